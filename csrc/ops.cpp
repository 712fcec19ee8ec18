// The torch operators, on the stable ABI: check every argument, plan the segments, pick a launcher.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "plan.h"

namespace dsx {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;

// One operator call. Nothing of the caller's is written before `move` or `measure`.
class Call {
 public:
  struct Operand {
    char* data;
    int64_t numel;
    Dtype dtype;
    int64_t bytes(int64_t elements) const { return elements * (dtype == Dtype::f32 ? 4 : 2); }
  };

  explicit Call(const Tensor& first) : on_cuda_(first.is_cuda()), device_(first.get_device_index()) {
#ifndef DSX_WITH_CUDA
    STD_TORCH_CHECK(!on_cuda_, "the kernels were built without CUDA");
#endif
  }

  Operand input(const Tensor& tensor) { return operand(tensor, false); }
  Operand output(const Tensor& tensor) { return operand(tensor, true); }

  void request_stats(const Tensor& out, int64_t numel) {
    check_placement(out);
    STD_TORCH_CHECK(out.scalar_type() == ScalarType::Double && out.is_contiguous() && out.numel() == numel,
                    "statistics need ", numel, " contiguous float64 elements");
    stats_ = static_cast<double*>(out.data_ptr());
  }

  void add(const Operand& source, int64_t source_offset, const Operand& target, int64_t target_offset, int64_t numel,
           int64_t chunk, size_t index) {
    if (numel == 0) return;
    segments_[static_cast<int>(source.dtype)][static_cast<int>(target.dtype)].push_back(
        {source.data + source.bytes(source_offset), target.data + target.bytes(target_offset), numel, chunk,
         static_cast<int32_t>(index)});
  }

  void move(Move move) {
    check_no_overlap();
    move.squares = stats_;
    launch([&](const Segments& segments, Dtype source, Dtype target, [[maybe_unused]] void* stream) {
#ifdef DSX_WITH_CUDA
      if (on_cuda_) return move_on_cuda(segments, source, target, move, stream);
#endif
      move_on_cpu(segments, source, target, move);
    });
    for (auto& [original, dense] : write_back_) torch::stable::copy_(original, dense);
  }

  void measure(int columns) {
    launch([&](const Segments& segments, Dtype dtype, Dtype, [[maybe_unused]] void* stream) {
#ifdef DSX_WITH_CUDA
      if (on_cuda_) return measure_on_cuda(segments, dtype, stats_, columns, stream);
#endif
      measure_on_cpu(segments, dtype, stats_, columns);
    });
  }

 private:
  using Range = std::pair<const char*, const char*>;

  void check_placement(const Tensor& tensor) const {
    STD_TORCH_CHECK(on_cuda_ ? tensor.is_cuda() && tensor.get_device_index() == device_ : tensor.is_cpu(),
                    "all tensors must be on one CPU or CUDA device");
    int32_t layout;  // Tensor has no layout() in torch 2.10
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
    STD_TORCH_CHECK(layout == aoti_torch_layout_strided(), "tensors must be dense");
  }

  static Dtype dtype_of(const Tensor& tensor) {
    const ScalarType type = tensor.scalar_type();
    if (type == ScalarType::Float) return Dtype::f32;
    if (type == ScalarType::BFloat16) return Dtype::bf16;
    STD_TORCH_CHECK(type == ScalarType::Half, "tensors must be float32, bfloat16 or float16");
    return Dtype::f16;
  }

  Operand operand(const Tensor& tensor, bool written) {
    check_placement(tensor);
    Operand operand{nullptr, tensor.numel(), dtype_of(tensor)};
    if (operand.numel == 0) return operand;
    operand.data = static_cast<char*>(tensor.data_ptr());
    STD_TORCH_CHECK(operand.data != nullptr, "a tensor's storage has been freed");
    if (tensor.is_contiguous()) {
      (written ? outputs_ : inputs_).emplace_back(operand.data, operand.data + operand.bytes(operand.numel));
      return operand;
    }
    // Strided tensors are rare, so they go through a dense copy.
    for (int64_t dim = 0; written && dim < tensor.dim(); ++dim) {
      STD_TORCH_CHECK(tensor.stride(dim) != 0 || tensor.size(dim) == 1, "cannot write to an expanded tensor");
    }
    dense_copies_.push_back(torch::stable::contiguous(tensor));
    if (written) write_back_.emplace_back(tensor, dense_copies_.back());
    operand.data = static_cast<char*>(dense_copies_.back().data_ptr());
    return operand;
  }

  void check_no_overlap() {
    if (!std::is_sorted(outputs_.begin(), outputs_.end())) std::sort(outputs_.begin(), outputs_.end());
    for (size_t i = 1; i < outputs_.size(); ++i) {
      STD_TORCH_CHECK(outputs_[i - 1].second <= outputs_[i].first, "the tensors to write overlap each other");
    }
    for (const Range& input : inputs_) {
      const auto next = std::partition_point(outputs_.begin(), outputs_.end(),
                                             [&](const Range& output) { return output.second <= input.first; });
      STD_TORCH_CHECK(next == outputs_.end() || input.second <= next->first, "an input overlaps an output");
    }
  }

  template <typename Launcher>
  void launch(Launcher&& launcher) {
    void* stream = nullptr;
#ifdef DSX_WITH_CUDA
    std::optional<torch::stable::accelerator::DeviceGuard> guard;
    if (on_cuda_) {
      guard.emplace(device_);
      TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &stream));
    }
#endif
    for (int source = 0; source < kDtypes; ++source) {
      for (int target = 0; target < kDtypes; ++target) {
        const Segments& segments = segments_[source][target];
        if (!segments.empty()) launcher(segments, static_cast<Dtype>(source), static_cast<Dtype>(target), stream);
      }
    }
  }

  const bool on_cuda_;
  const int32_t device_;
  double* stats_ = nullptr;
  Segments segments_[kDtypes][kDtypes];
  std::vector<Range> inputs_, outputs_;
  Tensors dense_copies_;
  std::vector<std::pair<Tensor, Tensor>> write_back_;
};

// Plans the move between `tensors` and the rows of `flat`, and returns the length of a row.
int64_t plan_rows(Call& call, const Tensors& tensors, const Tensor& flat, int64_t rows, bool to_flat) {
  STD_TORCH_CHECK(rows >= 1, "world_size must be at least 1");
  STD_TORCH_CHECK(flat.dim() == 1 && flat.numel() % rows == 0, "the flat tensor must be 1-D and hold whole rows");
  const Call::Operand buffer = to_flat ? call.output(flat) : call.input(flat);
  const int64_t row_length = buffer.numel / rows;
  int64_t column = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Call::Operand piece = to_flat ? call.input(tensors[i]) : call.output(tensors[i]);
    const int64_t chunk = ceil_div(piece.numel, rows);
    STD_TORCH_CHECK(chunk <= row_length - column, "the flat tensor is too short");
    if (to_flat) call.add(piece, 0, buffer, column, piece.numel, chunk, i);
    else call.add(buffer, column, piece, 0, piece.numel, chunk, i);
    column += chunk;
  }
  STD_TORCH_CHECK(column == row_length, "the flat tensor is too long");
  return row_length;
}

void flatten(Tensors tensors, Tensor out, int64_t rows, double scale, std::optional<Tensor> squares) {
  Call call(out);
  if (squares) call.request_stats(*squares, tensors.size());
  const int64_t row_length = plan_rows(call, tensors, out, rows, true);
  call.move({rows, 0, row_length, static_cast<float>(scale), false});
}

void unflatten(Tensor flat, Tensors tensors, int64_t rows, double scale, bool accumulate) {
  Call call(flat);
  const int64_t row_length = plan_rows(call, tensors, flat, rows, false);
  call.move({rows, row_length, 0, static_cast<float>(scale), accumulate});
}

void transfer(Tensors sources, Tensors targets, double scale, bool accumulate, std::optional<Tensor> squares) {
  STD_TORCH_CHECK(sources.size() == targets.size(), "each source needs one target");
  if (sources.empty()) return;
  Call call(sources[0]);
  if (squares) call.request_stats(*squares, sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    const Call::Operand source = call.input(sources[i]), target = call.output(targets[i]);
    STD_TORCH_CHECK(source.numel == target.numel, "source and target ", i, " differ in size");
    call.add(source, 0, target, 0, source.numel, source.numel, i);
  }
  call.move({1, 0, 0, static_cast<float>(scale), accumulate});
}

void measure(Tensors tensors, Tensor out) {
  Call call(out);
  const int columns = out.dim() == 1 ? 1 : kStatsColumns;
  call.request_stats(out, tensors.size() * columns);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Call::Operand operand = call.input(tensors[i]);
    call.add(operand, 0, operand, 0, operand.numel, operand.numel, i);
  }
  call.measure(columns);
}

}  // namespace

// Statistics are added to what `squares` and `out` hold, so the caller passes zeros.
STABLE_TORCH_LIBRARY(deepspeed_ext, library) {
  library.def("flatten(Tensor[] tensors, Tensor(a!) out, int rows, float scale, Tensor(b!)? squares) -> ()");
  library.def("unflatten(Tensor flat, Tensor(a!)[] tensors, int rows, float scale, bool accumulate) -> ()");
  library.def(
      "transfer(Tensor[] sources, Tensor(a!)[] targets, float scale, bool accumulate, Tensor(b!)? squares) -> ()");
  library.def("measure(Tensor[] tensors, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(deepspeed_ext, CompositeExplicitAutograd, library) {
  library.impl("flatten", TORCH_BOX(&flatten));
  library.impl("unflatten", TORCH_BOX(&unflatten));
  library.impl("transfer", TORCH_BOX(&transfer));
  library.impl("measure", TORCH_BOX(&measure));
}

}  // namespace dsx
