// Operators: each runs its CPU kernel on the device's memory, and its schema says what it reads and writes.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/as_strided_native.h>
#include <torch/library.h>

#include <mutex>
#include <set>
#include <unordered_map>

#include "device.h"

namespace sim {
namespace {

using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;
using Arguments = c10::ArrayRef<const IValue>;

// CUDA takes this much from pageable memory without making the host wait.
constexpr size_t kStagedBytes = 64 << 10;

template <typename Visit>
void each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
  }
}

template <typename Convert>
IValue map_tensors(const IValue& value, Convert&& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(convert(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, convert));
  return list;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

bool touches_no_data(const c10::OperatorHandle& op) {
  static const std::set<std::string> names{"aten::resize_", "aten::set_", "aten::is_set_to"};
  const auto& results = op.schema().returns();
  return names.count(op.schema().name()) || (!results.empty() && results[0].alias_info() && !is_written(results[0]));
}

bool is_foreach(const c10::OperatorHandle& op) { return op.schema().name().starts_with("aten::_foreach_"); }

// Other kernels only call further operators.
bool has_cpu_kernel(const c10::OperatorHandle& op) {
  const bool is_ours = op.schema().name().starts_with("deepspeed_ext::");  // one kernel serves all devices
  return is_ours || op.hasKernelForDispatchKey(DispatchKey::CPU);
}

// An operator that edits in place moves those bytes twice.
bool reads_what_it_writes(const c10::FunctionSchema& schema, Arguments arguments, size_t argument) {
  static const std::set<std::string> only_write{"aten::copy_", "aten::zero_", "aten::fill_", "aten::_foreach_copy_",
                                                "aten::_foreach_zero_"};
  const std::string &name = schema.name(), &operand = schema.arguments()[argument].name();
  if (name == "deepspeed_ext::adam") return operand != "weights" || arguments.back().toBool();
  return name.ends_with('_') && !only_write.count(name) && operand != "grads";  // fused optimizers only read those
}

// Our update takes a table on the host, which says what elements of the other tensors it uses.
bool has_table(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("deepspeed_ext::") && schema.arguments()[0].name() == "table";
}

bool is_table(const c10::FunctionSchema& schema, size_t argument) {
  return has_table(schema) && (argument == 0 || schema.arguments()[argument].name() == "steps");
}

// Visits the tensors of one argument, or only the parts that the table names.
template <typename Visit>
void each_used(const c10::FunctionSchema& schema, Arguments arguments, size_t argument, Visit&& visit) {
  if (!has_table(schema) || !arguments[argument].isTensorList()) return each_tensor(arguments[argument], visit);
  Inside inside;
  const std::string& name = schema.arguments()[argument].name();
  const int column = name == "grads" ? 3 : name == "weights" ? 5 : 1;
  const auto table = arguments[0].toTensor().accessor<int64_t, 2>();
  std::vector<std::array<int64_t, 3>> runs;  // tensor, begin and end
  for (int64_t i = 0; i < table.size(0); ++i) {
    const int64_t numel = table[i][0], tensor = table[i][column], begin = table[i][column + 1];
    if (!numel || tensor < 0 || (is_table(schema, 1) && !arguments[1].toTensor().accessor<double, 1>()[i])) continue;
    if (!runs.empty() && runs.back()[0] == tensor && runs.back()[2] == begin) runs.back()[2] += numel;
    else runs.push_back({tensor, begin, begin + numel});
  }
  for (const auto& [index, begin, end] : runs) {
    const at::Tensor tensor = arguments[argument].toTensorList().get(index);
    if (!tensor.is_contiguous()) visit(tensor);
    else visit(at::native::as_strided_tensorimpl(tensor, {end - begin}, {1}, tensor.storage_offset() + begin));
  }
}

// The tensors of one call.
struct Operands {
  void add(const c10::FunctionSchema& schema, Arguments arguments, size_t argument) {
    if (is_table(schema, argument)) return;
    const bool written = is_written(schema.arguments()[argument]);
    const bool twice = written && is_recording() && reads_what_it_writes(schema, arguments, argument);
    each_used(schema, arguments, argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || takes_host) add(tensor, written, twice);
    });
  }
  void add(const at::Tensor& tensor, bool written, bool twice = false) {
    add_use(uses, tensor, written);
    if (!is_recording() || tensor.layout() != at::kStrided) return;
    bytes += tensor.nbytes() * (twice ? 2 : 1);
    shapes.push_back(tensor.sizes().vec());
  }
  bool takes_host = false;
  std::vector<Use> uses;
  int64_t bytes = 0;
  std::vector<std::vector<int64_t>> shapes;
};

void pass_to_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CPU, *stack);
}

void run_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const char* name = schema.name().c_str();
  const size_t count = schema.arguments().size();
  const std::vector<IValue> arguments(stack->end() - count, stack->end());

  bool mixed = false;
  bool waits = op.hasTag(at::Tag::data_dependent_output) ||
               (op.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index");
  for (size_t i = 0; i < count; ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (is_table(schema, i)) continue;
    const bool indexes = argument.name() == "indices" && arguments[i].isList();
    each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      // Indices on the host are uploaded first, and a mask's elements are counted.
      if (indexes) waits |= tensor.is_cpu() || tensor.scalar_type() == at::kBool;
      else mixed |= !tensor.is_privateuseone() && (tensor.dim() > 0 || is_written(argument));
    });
  }
  if (mixed && is_foreach(op)) return pass_to_cpu_kernel(op, stack);  // which goes tensor by tensor
  TORCH_CHECK(!mixed, "Expected all tensors to be on the same device, but found ", kDevice, " and cpu in ", name);

  Inside inside;
  Operands operands;
  std::vector<Use> host_uses;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  Stack call;
  for (size_t i = 0; i < count; ++i) {
    const bool writes = is_written(schema.arguments()[i]);
    operands.add(schema, Arguments(arguments.data(), count), i);
    const auto convert = [&](const at::Tensor& tensor) {
      if (tensor.is_cpu()) add_use(host_uses, tensor, false);
      at::Tensor alias = on_host(tensor);
      if (writes) written.emplace_back(tensor, alias);
      return alias;
    };
    call.push_back(arguments[i].isDevice() ? IValue(c10::Device(c10::kCPU)) : map_tensors(arguments[i], convert));
  }
  if (!host_uses.empty()) start(kHost, name, host_uses);
  const Step step = start(current_stream(), name, operands.uses);
  op.callBoxed(call);

  operands.uses.clear();
  const auto store = [&](const at::Tensor& result, const at::Tensor& tensor) {
    on_host(tensor).copy_(result);
    operands.add(tensor, true);
    return tensor;
  };
  for (const auto& [tensor, alias] : written) {
    if (alias.sizes() != tensor.sizes()) store(alias, tensor.resize_(alias.sizes()));
  }
  torch::jit::drop(*stack, count);
  for (const IValue& value : call) {
    stack->push_back(map_tensors(value, [&](const at::Tensor& result) {
      for (const auto& [tensor, alias] : written) {
        if (alias.is_same(result)) return tensor;
      }
      const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      return store(dense, empty(dense.sizes(), dense.strides(), dense.scalar_type()));
    }));
  }
  extend(step, operands.uses);
  log({"kernel", step, operands.bytes, std::move(operands.shapes)});
  if (waits) host_wait(now(step.stream), name);
}

at::Tensor copy(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  Inside inside;
  const bool upload = source.is_cpu(), download = target.is_cpu();
  const at::Tensor& host = upload ? source : target;
  // Otherwise CUDA goes through a pageable copy of the host's tensor.
  const bool direct = (upload || download) && pinned_block_at(host.const_data_ptr()) &&
                      host.is_non_overlapping_and_dense() && (download || source.dtype() == target.dtype());
  std::vector<Use> uses, host_uses;
  add_use(upload && !direct ? host_uses : uses, source, false);
  add_use(download && !direct ? host_uses : uses, target, true);

  const char* kind = upload ? "upload" : download ? "download" : "kernel";
  if (upload && !host_uses.empty()) start(kHost, "aten::copy_", host_uses);
  const Step step = start(current_stream(), "aten::copy_", uses);
  on_host(target).copy_(on_host(source));
  log({kind, step, int64_t(target.nbytes() + (upload || download ? 0 : source.nbytes())), {{direct}}});
  const bool asynchronous = non_blocking && (direct || (upload && target.nbytes() <= kStagedBytes));
  if ((upload || download) && !asynchronous) host_wait(now(step.stream), upload ? "an upload" : "a download");
  if (download && !host_uses.empty()) start(kHost, "aten::copy_", host_uses);
  return target;
}

// The operator, if it reads or writes its tensors itself.
const c10::FunctionSchema* schema_of_kernel(const at::RecordFunction& call) {
  thread_local std::unordered_map<const char*, const c10::FunctionSchema*> known;
  const auto [entry, is_new] = known.try_emplace(call.name());
  if (const auto name = is_new ? call.operator_name() : std::nullopt) {
    const auto op = c10::Dispatcher::singleton().findSchema(*name);
    if (op && !touches_no_data(*op) && (has_cpu_kernel(*op) || name->name == "aten::copy_")) {
      entry->second = &op->schema();
    }
  }
  return entry->second;
}

// Operators on CPU tensors never come to the device's kernels, but may touch pinned memory.
std::unique_ptr<at::ObserverContext> observe_host(const at::RecordFunction& call) {
  const c10::FunctionSchema* schema = schema_of_kernel(call);
  if (!schema || call.inputs().size() != schema->arguments().size()) return nullptr;
  bool on_cpu = true;
  for (const IValue& value : call.inputs()) each_tensor(value, [&](const at::Tensor& t) { on_cpu &= t.is_cpu(); });
  if (!on_cpu) return nullptr;
  Operands operands{.takes_host = true};
  for (size_t i = 0; i < call.inputs().size(); ++i) operands.add(*schema, call.inputs(), i);
  if (operands.uses.empty() && !operands.bytes) return nullptr;
  log({"host kernel", start(kHost, schema->name().c_str(), operands.uses), operands.bytes, std::move(operands.shapes)});
  return nullptr;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy);
  at::addGlobalCallback(at::RecordFunctionCallback(observe_host).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace

void adopt_operators(const std::string& name_space) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* library = new torch::Library(torch::Library::IMPL, name_space, DispatchKey::PrivateUse1, __FILE__, __LINE__);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with(name_space + "::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;
    // A convolution would look for the device's own library.
    if (!has_cpu_kernel(*op) && !is_foreach(*op) && !name.name.starts_with("aten::convolution")) continue;
    library->impl(c10::toString(name).c_str(), touches_no_data(*op)
                                                   ? torch::CppFunction::makeFromBoxedFunction<&pass_to_cpu_kernel>()
                                                   : torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
}

void declare_access(const std::string& name, const std::vector<at::Tensor>& read,
                    const std::vector<at::Tensor>& written) {
  Operands host, device;
  for (const at::Tensor& tensor : read) (tensor.is_cpu() ? host : device).add(tensor, false);
  for (const at::Tensor& tensor : written) (tensor.is_cpu() ? host : device).add(tensor, true);
  if (!host.uses.empty() || host.bytes) log({"host kernel", start(kHost, intern(name), host.uses), host.bytes});
  if (!device.uses.empty()) log({"kernel", start(current_stream(), intern(name), device.uses), device.bytes});
}

}  // namespace sim
