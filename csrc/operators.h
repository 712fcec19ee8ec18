// The operators, on dense memory. They check every argument before they write, and throw std::runtime_error.
#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace dsx {

constexpr int kCpu = -1;

// A contiguous tensor.
struct Array {
  void* data;
  int64_t numel;
  int32_t dim;
  int16_t device;  // a CUDA device's index, or kCpu
  torch::headeronly::ScalarType type;
};
using Arrays = std::vector<Array>;

// Statistics are added to what `squares` and `out` hold, so the caller passes zeros.
void flatten(const Arrays& tensors, const Array& out, int64_t rows, double scale, const std::optional<Array>& squares);
void unflatten(const Array& flat, const Arrays& tensors, int64_t rows, double scale, bool accumulate);
void transfer(const Arrays& sources, const Arrays& targets, double scale, bool accumulate,
              const std::optional<Array>& squares);
void measure(const Arrays& tensors, const Array& out);

// ops/adam.py describes these two. Pieces that overlap are the caller's business.
void adam(const Array& table, const Array& steps, const Arrays& masters, const Arrays& exp_avgs,
          const Arrays& exp_avg_sqs, const Arrays& grads, const Arrays& weights, double factor,
          const std::optional<Array>& device_factor, double lr, double beta1, double beta2, double eps,
          double weight_decay, bool decoupled, bool maximize, bool bias_correction, bool takes_written);
void take_written(const Array& table, const Arrays& masters, const Arrays& weights);

}  // namespace dsx
