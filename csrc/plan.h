// The segment planner: cuts a list of tensors into tiles that a CPU thread or a CUDA block handles.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <vector>

#ifdef __CUDACC__
#define DSX_SHARED __host__ __device__ __forceinline__
#else
#define DSX_SHARED inline
#endif

namespace dsx {

using BFloat16 = c10::BFloat16;
using Half = c10::Half;

enum class Dtype { f32, bf16, f16 };
constexpr int kDtypes = 3;

template <typename Visitor>
void visit_dtype(Dtype dtype, Visitor&& visitor) {
  switch (dtype) {
    case Dtype::f32: return visitor(float{});
    case Dtype::bf16: return visitor(BFloat16{});
    case Dtype::f16: return visitor(Half{});
  }
}

// One tensor's elements, seen as rows of `chunk`. Never empty.
struct Segment {
  const void* source;
  void* target;
  int64_t numel;
  int64_t chunk;
  int32_t index;  // of the tensor in the caller's list, and so of its statistics
};

// What all segments of a launch share. A row stride of 0 marks the side whose rows follow each other.
struct Move {
  int64_t rows = 1;
  int64_t source_row_stride = 0;
  int64_t target_row_stride = 0;
  float scale = 1.0f;
  bool accumulate = false;
  double* squares = nullptr;  // if set, gains the sum of squares of the values stored

  // Within one dtype such a move copies bits: quantized weights lie packed in floats, and some words look like NaN.
  DSX_SHARED bool is_verbatim() const { return scale == 1.0f && !accumulate && !squares; }
};

// The columns of `measure`, in order.
struct Stats {
  double squares = 0, sum = 0, max_abs = 0, zeros = 0, nonfinite = 0;

  DSX_SHARED void merge(const Stats& other) {
    squares += other.squares;
    sum += other.sum;
    max_abs = other.max_abs > max_abs ? other.max_abs : max_abs;
    zeros += other.zeros;
    nonfinite += other.nonfinite;
  }
};
constexpr int kStatsColumns = 5;

// `count` elements to move, then `padding` zeros to store.
struct Tile {
  int64_t source_offset, target_offset;
  int32_t count, padding;
};

DSX_SHARED int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
DSX_SHARED int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

DSX_SHARED int64_t tile_count(const Segment& segment, int64_t rows, int64_t tile_size) {
  return rows * ceil_div(segment.chunk, tile_size);
}

DSX_SHARED Tile locate(const Segment& segment, const Move& move, int64_t tile, int64_t tile_size) {
  const int64_t tiles_per_row = ceil_div(segment.chunk, tile_size);
  const int64_t row = tiles_per_row == 1 ? tile : tile / tiles_per_row;
  const int64_t column = (tile - row * tiles_per_row) * tile_size;
  const int64_t width = clamp(segment.chunk - column, 0, tile_size);
  const int64_t count = clamp(segment.numel - row * segment.chunk - column, 0, width);
  // An offset past the end of a tensor is not a valid pointer, even if nothing is read through it.
  const auto offset = [&](int64_t row_stride) -> int64_t {
    return row_stride ? row * row_stride + column : count ? row * segment.chunk + column : 0;
  };
  return {offset(move.source_row_stride), offset(move.target_row_stride), static_cast<int32_t>(count),
          static_cast<int32_t>(move.target_row_stride ? width - count : 0)};
}

// Product and sum round separately, as two torch operations do; the CPU build disables contraction.
DSX_SHARED float scaled(float value, float scale) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(value, scale);
#else
  return value * scale;
#endif
}

using Segments = std::vector<Segment>;

// Statistics go to `out[index * columns]`; one column means the sum of squares alone.
void move_on_cpu(const Segments& segments, Dtype source, Dtype target, const Move& move);
void measure_on_cpu(const Segments& segments, Dtype dtype, double* out, int columns);
void move_on_cuda(const Segments& segments, Dtype source, Dtype target, const Move& move, void* stream);
void measure_on_cuda(const Segments& segments, Dtype dtype, double* out, int columns, void* stream);

}  // namespace dsx
