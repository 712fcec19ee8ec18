// Registers the operators with torch's dispatcher, on the stable ABI.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <utility>

#include "operators.h"

namespace dsx {
namespace {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;

// The tensors of one call as arrays. Strided tensors are rare, so they go through a dense copy.
class Dense {
 public:
  Array input(const Tensor& tensor) { return array(tensor, false); }
  Array output(const Tensor& tensor) { return array(tensor, true); }
  Arrays input(const Tensors& tensors) { return arrays(tensors, false); }
  Arrays output(const Tensors& tensors) { return arrays(tensors, true); }
  std::optional<Array> input(const std::optional<Tensor>& tensor) { return optional(tensor, false); }
  std::optional<Array> output(const std::optional<Tensor>& tensor) { return optional(tensor, true); }

  void write_back() {
    for (auto& [original, dense] : written_) torch::stable::copy_(original, dense);
  }

 private:
  std::optional<Array> optional(const std::optional<Tensor>& tensor, bool written) {
    return tensor ? std::optional(array(*tensor, written)) : std::nullopt;
  }

  Arrays arrays(const Tensors& tensors, bool written) {
    Arrays found;
    found.reserve(tensors.size());
    for (const Tensor& tensor : tensors) found.push_back(array(tensor, written));
    return found;
  }

  Array array(const Tensor& tensor, bool written) {
    const bool on_cpu = tensor.is_cpu();
    STD_TORCH_CHECK(on_cpu || tensor.is_cuda(), "all tensors must be on one CPU or CUDA device");
    int32_t layout;  // Tensor has no layout() in torch 2.10
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
    STD_TORCH_CHECK(layout == aoti_torch_layout_strided(), "tensors must be dense");
    Array array{nullptr, tensor.numel(), static_cast<int32_t>(tensor.dim()),
                static_cast<int16_t>(on_cpu ? kCpu : tensor.get_device_index()), tensor.scalar_type()};
    if (array.numel == 0) return array;
    array.data = tensor.data_ptr();
    if (!array.data || tensor.is_contiguous()) return array;
    for (int64_t dim = 0; written && dim < tensor.dim(); ++dim) {
      STD_TORCH_CHECK(tensor.stride(dim) != 0 || tensor.size(dim) == 1, "cannot write to an expanded tensor");
    }
    copies_.push_back(torch::stable::contiguous(tensor));
    if (written) written_.emplace_back(tensor, copies_.back());
    array.data = copies_.back().data_ptr();
    return array;
  }

  Tensors copies_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void flatten_op(Tensors tensors, Tensor out, int64_t rows, double scale, std::optional<Tensor> squares) {
  Dense dense;
  flatten(dense.input(tensors), dense.output(out), rows, scale, dense.output(squares));
  dense.write_back();
}

void unflatten_op(Tensor flat, Tensors tensors, int64_t rows, double scale, bool accumulate) {
  Dense dense;
  unflatten(dense.input(flat), dense.output(tensors), rows, scale, accumulate);
  dense.write_back();
}

void transfer_op(Tensors sources, Tensors targets, double scale, bool accumulate, std::optional<Tensor> squares) {
  Dense dense;
  transfer(dense.input(sources), dense.output(targets), scale, accumulate, dense.output(squares));
  dense.write_back();
}

void measure_op(Tensors tensors, Tensor out) {
  Dense dense;
  measure(dense.input(tensors), dense.output(out));
  dense.write_back();
}

void adam_op(Tensor table, Tensor steps, Tensors masters, Tensors exp_avgs, Tensors exp_avg_sqs, Tensors grads,
             Tensors weights, double factor, std::optional<Tensor> device_factor, double lr, double beta1, double beta2,
             double eps, double weight_decay, bool decoupled, bool maximize, bool bias_correction, bool takes_written) {
  Dense dense;
  adam(dense.input(table), dense.input(steps), dense.output(masters), dense.output(exp_avgs), dense.output(exp_avg_sqs),
       dense.input(grads), dense.output(weights), factor, dense.input(device_factor),
       lr, beta1, beta2, eps, weight_decay, decoupled, maximize, bias_correction, takes_written);
  dense.write_back();
}

void take_written_op(Tensor table, Tensors masters, Tensors weights) {
  Dense dense;
  take_written(dense.input(table), dense.output(masters), dense.input(weights));
  dense.write_back();
}

}  // namespace

STABLE_TORCH_LIBRARY(deepspeed_ext, library) {
  library.def("flatten(Tensor[] tensors, Tensor(a!) out, int rows, float scale, Tensor(b!)? squares) -> ()");
  library.def("unflatten(Tensor flat, Tensor(a!)[] tensors, int rows, float scale, bool accumulate) -> ()");
  library.def(
      "transfer(Tensor[] sources, Tensor(a!)[] targets, float scale, bool accumulate, Tensor(b!)? squares) -> ()");
  library.def("measure(Tensor[] tensors, Tensor(a!) out) -> ()");
  library.def(
      "adam(Tensor table, Tensor steps, Tensor(a!)[] masters, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
      "Tensor[] grads, Tensor(d!)[] weights, float factor, Tensor? device_factor, float lr, float beta1, float beta2, "
      "float eps, float weight_decay, bool decoupled, bool maximize, bool bias_correction, bool take_written) -> ()");
  library.def("take_written(Tensor table, Tensor(a!)[] masters, Tensor[] weights) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(deepspeed_ext, CompositeExplicitAutograd, library) {
  library.impl("flatten", TORCH_BOX(&flatten_op));
  library.impl("unflatten", TORCH_BOX(&unflatten_op));
  library.impl("transfer", TORCH_BOX(&transfer_op));
  library.impl("measure", TORCH_BOX(&measure_op));
  library.impl("adam", TORCH_BOX(&adam_op));
  library.impl("take_written", TORCH_BOX(&take_written_op));
}

}  // namespace dsx
