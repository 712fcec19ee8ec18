// Calls the operators, and a few of torch's own methods, straight from Python. For small tensors, the dispatcher costs
// several times the work.
// This file alone is outside torch's stable ABI, so the library is built without it where it does not compile.
#include <Python.h>

#include <ATen/record_function.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "operators.h"

namespace dsx {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// How a tensor's Python object begins. The header that says so takes far longer to compile, so `bind` checks it.
struct TensorObject {
  PyObject_HEAD
  c10::TensorImpl* impl;
};

PyObject *tensor_type, *parameter_type;  // torch keeps them alive

bool is_plain(const c10::TensorImpl& tensor) {
  const DispatchKeySet keys = tensor.key_set()
                                  .remove(DispatchKey::AutogradFunctionality)
                                  .remove(DispatchKey::ADInplaceOrView)
                                  .remove(DispatchKey::AutocastCPU)
                                  .remove(DispatchKey::AutocastCUDA);
  constexpr DispatchKeySet on_cpu(DispatchKey::CPU), on_cuda(DispatchKey::CUDA);
  return (keys == on_cpu || keys == on_cuda) && tensor.is_contiguous();
}

// Whether it is a class of tensors that leaves `__torch_function__` off, as nn.Parameter does.
bool is_plain(PyTypeObject* kind) {
  static PyObject* last = nullptr;  // which we keep alive
  PyObject* type = reinterpret_cast<PyObject*>(kind);
  if (type == tensor_type || type == parameter_type || type == last) return true;
  if (!PyType_IsSubtype(kind, reinterpret_cast<PyTypeObject*>(tensor_type))) return false;
  PyObject* own = PyObject_GetAttrString(type, "__torch_function__");
  PyObject* off = PyObject_GetAttrString(parameter_type, "__torch_function__");
  if (own && own == off) Py_XDECREF(std::exchange(last, Py_NewRef(type)));
  Py_XDECREF(own);
  Py_XDECREF(off);
  PyErr_Clear();
  return type == last;
}

// Each returns false for anything unusual, which is left to the dispatcher.
bool parse(PyObject* object, Array& array) {
  if (!is_plain(Py_TYPE(object))) return false;
  c10::TensorImpl& tensor = *reinterpret_cast<TensorObject*>(object)->impl;
  if (!is_plain(tensor)) return false;
  array = {tensor.storage().nbytes() ? tensor.mutable_data() : nullptr, tensor.numel(),
           static_cast<int32_t>(tensor.dim()), static_cast<int16_t>(tensor.is_cpu() ? kCpu : tensor.get_device()),
           tensor.dtype().toScalarType()};
  return true;
}

bool parse(PyObject* object, Arrays& arrays) {
  if (!PyList_Check(object)) return false;
  arrays.resize(PyList_GET_SIZE(object));
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!parse(PyList_GET_ITEM(object, i), arrays[i])) return false;
  }
  return true;
}

bool parse(PyObject* object, std::optional<Array>& array) {
  return object == Py_None || parse(object, array.emplace());
}

bool parse(PyObject* object, int64_t& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

bool parse(PyObject* object, double& value) {
  if (int64_t whole; parse(object, whole)) {
    value = whole;
    return true;
  }
  if (!PyFloat_CheckExact(object)) return false;
  value = PyFloat_AS_DOUBLE(object);
  return true;
}

bool parse(PyObject* object, bool& value) {
  value = object == Py_True;
  return PyBool_Check(object);
}

// Profilers and dispatch modes see only what the dispatcher calls.
bool is_watched() {
  return at::hasCallbacks() || c10::impl::tls_local_dispatch_key_set().included_.has(DispatchKey::Python);
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

template <typename... Arguments>
bool try_directly(void (*function)(Arguments...), PyObject* const* objects, Py_ssize_t count) {
  if (count != sizeof...(Arguments) || is_watched()) return false;
  std::tuple<std::decay_t<Arguments>...> arguments;
  if (!std::apply([&](auto&... each) { return (parse(*objects++, each) && ...); }, arguments)) return false;
  WithoutGil unlocked;
  std::apply(function, arguments);
  return true;
}

template <auto kFunction>
PyObject* call(PyObject* dispatched, PyObject* const* objects, Py_ssize_t count) {
  try {
    if (try_directly(kFunction, objects, count)) Py_RETURN_NONE;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return PyObject_Vectorcall(dispatched, objects, count, nullptr);
}

c10::TensorImpl* impl_of(PyObject* object) {
  const bool is_tensor = PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type));
  return is_tensor ? reinterpret_cast<TensorObject*>(object)->impl : nullptr;
}

// Whether the two differ only in their storage.
bool fits(const c10::TensorImpl* tensor, const c10::TensorImpl* source, bool is_transposed) {
  if (!tensor || !source || !source->has_storage() || source->is_python_dispatch()) return false;
  if (tensor->dtype() != source->dtype() || tensor->device() != source->device()) return false;
  if (!is_transposed) return tensor->sizes() == source->sizes() && tensor->strides() == source->strides();
  const auto is_reverse = [](auto a, auto b) { return std::equal(a.begin(), a.end(), b.rbegin(), b.rend()); };
  return is_reverse(tensor->sizes(), source->sizes()) && is_reverse(tensor->strides(), source->strides());
}

// These three are those of ops/rebind.py, which gets anything unusual.
PyObject* rebind(PyObject* in_python, PyObject* const* objects, Py_ssize_t count) {
  static PyObject* const class_name = PyUnicode_InternFromString("__class__");
  const auto fall_back = [&] { return PyObject_Vectorcall(in_python, objects, count, nullptr); };
  if (count != 5 || !PyList_Check(objects[0]) || !PyList_Check(objects[1])) return fall_back();
  PyObject *tensors = objects[0], *sources = objects[1], *kind = objects[2];
  const bool is_lazy = objects[3] == Py_True, is_transposed = objects[4] == Py_True;
  if (PyList_GET_SIZE(tensors) != PyList_GET_SIZE(sources)) return fall_back();
  try {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors); ++i) {
      PyObject* object = PyList_GET_ITEM(tensors, i);
      c10::TensorImpl *tensor = impl_of(object), *source = impl_of(PyList_GET_ITEM(sources, i));
      if (!fits(tensor, source, is_transposed)) return fall_back();  // which may repeat what is done
      if (PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object)); type != kind) {
        if (PyObject_SetAttr(object, class_name, kind)) return nullptr;
      }
      tensor->set_python_dispatch(is_lazy);
      tensor->set_storage_keep_dtype(source->storage());
      tensor->set_storage_offset(source->storage_offset());
    }
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* watch_writes(PyObject* in_python, PyObject* const* objects, Py_ssize_t count) {
  c10::TensorImpl* tensor = count == 1 ? impl_of(objects[0]) : nullptr;
  if (!tensor || !is_plain(*tensor)) return PyObject_Vectorcall(in_python, objects, count, nullptr);
  return PyBool_FromLong(bool(c10::impl::cow::lazy_clone_storage(*tensor->storage().unsafeGetStorageImpl())));
}

PyObject* is_unwritten(PyObject* in_python, PyObject* const* objects, Py_ssize_t count) {
  c10::TensorImpl *param = count == 2 ? impl_of(objects[0]) : nullptr, *whole = param ? impl_of(objects[1]) : nullptr;
  if (!fits(param, whole, false) || !is_plain(*param)) return PyObject_Vectorcall(in_python, objects, count, nullptr);
  const c10::Storage& storage = param->storage();
  const bool is_same = storage.is_alias_of(whole->storage()) && param->storage_offset() == whole->storage_offset();
  return PyBool_FromLong(is_same && c10::impl::cow::is_cow_data_ptr(storage.data_ptr()));
}

// torch's own takes as long for each tensor as a kernel takes to move a kilobyte.
PyObject* increment_version(PyObject* in_torch, PyObject* tensors) {
  if (!PyList_Check(tensors)) return PyObject_CallOneArg(in_torch, tensors);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors); ++i) {
    c10::TensorImpl* tensor = impl_of(PyList_GET_ITEM(tensors, i));
    if (!tensor || !tensor->version_counter().enabled()) return PyObject_CallOneArg(in_torch, tensors);
    tensor->bump_version();
  }
  Py_RETURN_NONE;
}

PyMethodDef entry(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

PyMethodDef entries[] = {entry("flatten", call<flatten>), entry("unflatten", call<unflatten>),
                         entry("transfer", call<transfer>), entry("measure", call<measure>),
                         entry("adam", call<adam>), entry("take_written", call<take_written>),
                         entry("rebind", rebind), entry("watch_writes", watch_writes),
                         entry("is_unwritten", is_unwritten), {"increment_version", increment_version, METH_O, nullptr}};

// bind(name, operator, torch.Tensor, torch.nn.Parameter, any tensor): a shortcut to `operator`, or that itself.
PyObject* bind(PyObject*, PyObject* arguments) {
  const char* name;
  PyObject *dispatched, *tensor;
  if (!PyArg_ParseTuple(arguments, "sOOOO", &name, &dispatched, &tensor_type, &parameter_type, &tensor)) return nullptr;
  PyObject* address = PyObject_GetAttrString(tensor, "_cdata");
  if (!address) return nullptr;
  const bool is_laid_out_so = PyLong_AsVoidPtr(address) == reinterpret_cast<TensorObject*>(tensor)->impl;
  Py_DECREF(address);
  for (PyMethodDef& method : entries) {
    if (is_laid_out_so && std::string(name) == method.ml_name) return PyCFunction_New(&method, dispatched);
  }
  return Py_NewRef(dispatched);
}

PyMethodDef methods[] = {{"bind", bind, METH_VARARGS, nullptr}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "libdeepspeed_ext", nullptr, -1, methods};

}  // namespace
}  // namespace dsx

PyMODINIT_FUNC PyInit_libdeepspeed_ext() { return PyModule_Create(&dsx::module); }
