// The Python module.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <map>
#include <unordered_map>

#include "collectives.h"
#include "device.h"

namespace sim {
namespace {

constexpr size_t kLinesShown = 3;
constexpr const char* kPlumbing[] = {"/torch/", "/deepspeed/comm/", "/deepspeed/utils/nvtx", "/_pytest/", "/pluggy/",
                                     "/simulated/in_", "/simulated/device", "/simulated/plugin", "/typing_extensions"};

// The file's last two names, or nothing for code that only passes calls on.
const std::string& file_of(PyCodeObject* code) {
  static auto& files = *new std::unordered_map<PyCodeObject*, std::string>;
  const auto [entry, is_new] = files.try_emplace(code);
  if (is_new) {
    Py_INCREF(code);
    const std::string path = PyUnicode_AsUTF8(code->co_filename);
    for (const char* plumbing : kPlumbing) {
      if (path.find(plumbing) != std::string::npos) return entry->second;
    }
    size_t start = path.rfind("/deepspeed/");
    if (start == std::string::npos) start = path.rfind('/', path.rfind('/') - 1);
    entry->second = path.substr(start + 1);
  }
  return entry->second;
}

}  // namespace

const char* python_lines() {
  using Lines = std::array<std::pair<PyCodeObject*, int>, kLinesShown>;
  static auto& texts = *new std::map<Lines, std::string>;
  if (!Py_IsInitialized()) return "exit";
  py::gil_scoped_acquire gil;
  Lines lines{};
  size_t found = 0;
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame && found < kLinesShown) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    if (!file_of(code).empty()) lines[found++] = {code, PyFrame_GetLineNumber(frame)};
    Py_DECREF(code);
    PyFrameObject* caller = PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = caller;
  }
  Py_XDECREF(frame);
  if (!found) return "a node of autograd";
  std::string& text = texts[lines];
  for (size_t i = text.empty() ? 0 : found; i < found; ++i) {
    text += c10::str(i ? " < " : "", file_of(lines[i].first), ":", lines[i].second);
  }
  return text.c_str();
}

PYBIND11_MODULE(simulator, module) {
  module.def("adopt_operators", adopt_operators);
  module.def("declare_access", declare_access);
  module.def("make_backend", [](std::optional<c10::intrusive_ptr<c10d::Store>> store, int rank, int size,
                                std::chrono::milliseconds timeout) {
    return make_backend(store.value_or(nullptr), rank, size, timeout);
  });
  module.def("set_timeout", [](c10d::Backend& backend, std::chrono::milliseconds time) { backend.setTimeout(time); });
  module.def("timeout_of", [](c10d::Backend& backend) { return backend.getBackendOptions()->timeout; });
  module.def("collectives_started", [](c10d::Backend& backend) { return backend.getSequenceNumberForGroup(); });
  module.def("fill_in_all", fill_in_all, py::call_guard<py::gil_scoped_release>());
  module.def("fill_new_memory_with", [](unsigned char byte) { fresh_byte = byte; });
  module.def("host_waits", host_waits);
  module.def("take_faults", take_faults);
  module.def("start_recording", start_recording);
  module.def("mark", [](const std::string& kind, const std::string& name, int64_t bytes) {
    if (is_recording()) log({intern(kind), {kHost, 0, intern(name), python_lines()}, bytes});
  });
  module.def("stop_recording", [] {
    py::list rows;
    for (const Entry& entry : stop_recording()) {
      const Step& step = entry.step;
      rows.append(py::make_tuple(entry.kind, step.name, step.stream, step.tick, entry.bytes, entry.details, step.where,
                                 entry.host_ns));
    }
    return rows;
  });
}

}  // namespace sim
