// Adam's arithmetic, for one float or a vector of them, on the CPU and on CUDA.
#pragma once

#include <cmath>
#include <type_traits>

#include "plan.h"

namespace dsx {

// Consecutive elements with one step count. Never empty.
struct Piece {
  float *master, *exp_avg, *exp_avg_sq;
  const void* grad;
  void* weight;
  int64_t numel;
  float step_size;        // the negated learning rate over the first bias correction
  float correction_root;  // of the second bias correction
};
using Pieces = std::vector<Piece>;

DSX_SHARED int64_t tile_count(const Piece& piece, int64_t, int64_t tile_size) {
  return ceil_div(piece.numel, tile_size);
}

// What all pieces of a launch share.
struct Adam {
  float factor;                // on the gradient
  const float* device_factor;  // if set, a second one, which the host need not wait for
  float decay;                 // on the master, for AdamW
  float penalty;               // times the master, added to the gradient, for Adam
  bool lerps_from_grad;        // torch.lerp starts from the nearer end
  float lerp_weight;
  float beta2, one_minus_beta2, eps;
  bool takes_written;

  DSX_SHARED Adam with_one_factor() const {
    Adam adam = *this;
    if (device_factor) adam.factor *= *device_factor;
    return adam;
  }
};

// The type of a weight that is not there.
struct Absent {};

template <typename Visitor>
void visit_dtypes(Dtype grad, const Dtype* weight, Visitor&& visitor) {
  visit_dtype(grad, [&](auto g) {
    if (weight) visit_dtype(*weight, [&](auto w) { visitor(g, w); });
    else visitor(g, Absent{});
  });
}

struct ScalarMath {
  DSX_SHARED static float multiply(float a, float b) { return scaled(a, b); }
  DSX_SHARED static float root(float a) { return sqrtf(a); }
  DSX_SHARED static float multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(FP_FAST_FMAF)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
  }
};

// Rounds where torch.optim.Adam's operations round on a CPU, so the moments are the same to the bit.
template <typename Math, typename Value>
DSX_SHARED void step(const Adam& adam, const Piece& piece, Value grad, Value& master, Value& exp_avg,
                     Value& exp_avg_sq) {
  grad = Math::multiply(grad, adam.factor);
  if (adam.penalty != 0) grad = Math::multiply_add(master, Value{} + adam.penalty, grad);
  exp_avg = Math::multiply_add(grad - exp_avg, Value{} + adam.lerp_weight, adam.lerps_from_grad ? grad : exp_avg);
  exp_avg_sq = Math::multiply_add(grad * adam.one_minus_beta2, grad, exp_avg_sq * adam.beta2);
  const Value denominator = Math::root(exp_avg_sq) / piece.correction_root + adam.eps;
  master = Math::multiply(master, adam.decay) + exp_avg * piece.step_size / denominator;
}

// A weight that is not its rounded master has been written to.
template <typename Weight>
DSX_SHARED float master_of(float master, float weight) {
  return static_cast<float>(static_cast<Weight>(master)) == weight ? master : weight;
}

template <typename Weight>
DSX_SHARED void take_element(const Piece& piece, int64_t at) {
  piece.master[at] = master_of<Weight>(piece.master[at], static_cast<const Weight*>(piece.weight)[at]);
}

// Reads before it writes, because the weight may be the gradient's or the master's memory.
template <typename Grad, typename Weight>
DSX_SHARED void step_element(const Adam& adam, const Piece& piece, int64_t at) {
  constexpr bool kHasWeight = !std::is_same_v<Weight, Absent>;
  if constexpr (kHasWeight) {
    if (adam.takes_written) take_element<Weight>(piece, at);
  }
  const float grad = static_cast<const Grad*>(piece.grad)[at];
  float master = piece.master[at], exp_avg = piece.exp_avg[at], exp_avg_sq = piece.exp_avg_sq[at];
  step<ScalarMath>(adam, piece, grad, master, exp_avg, exp_avg_sq);
  piece.master[at] = master;
  piece.exp_avg[at] = exp_avg;
  piece.exp_avg_sq[at] = exp_avg_sq;
  if constexpr (kHasWeight) static_cast<Weight*>(piece.weight)[at] = static_cast<Weight>(master);
}

void step_on_cpu(const Pieces& pieces, Dtype grad, const Dtype* weight, const Adam& adam);
void take_on_cpu(const Pieces& pieces, Dtype weight);
void step_on_cuda(const Pieces& pieces, Dtype grad, const Dtype* weight, const Adam& adam, void* stream);
void take_on_cuda(const Pieces& pieces, Dtype weight, void* stream);

}  // namespace dsx
