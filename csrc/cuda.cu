// The CUDA launcher: one block per tile. Everything that indexes memory is in grid.h.
#include <cuda_runtime.h>

#include <string>

#include "grid.h"

namespace dsx {
namespace {

using namespace grid;

constexpr int kWarp = 32;

// The result is valid in thread 0.
template <typename Combine>
__device__ double reduce_block(double value, Combine combine) {
  __shared__ double of_warp[kThreads / kWarp];
  for (int step = kWarp / 2; step > 0; step /= 2) value = combine(value, __shfl_down_sync(~0u, value, step));
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) value = combine(value, of_warp[warp]);
  }
  __syncthreads();  // the next reduction writes `of_warp` again
  return value;
}

__device__ void add_over_block(double* total, double value) {
  value = reduce_block(value, [](double a, double b) { return a + b; });
  if (threadIdx.x == 0) atomicAdd(total, value);
}

// Magnitudes are not negative, so their bit patterns sort as they do.
__device__ void max_over_block(double* largest, double value) {
  value = reduce_block(value, [](double a, double b) { return fmax(a, b); });
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<long long*>(largest), __double_as_longlong(value));
}

template <typename Source, typename Target>
__global__ void __launch_bounds__(kThreads)
    move_kernel(const __grid_constant__ Table<Segment> table, const Move move) {
  const Block block = find_block(table, move, blockIdx.x);
  const double squares = move_thread<Source, Target>(block, move, threadIdx.x);
  if (move.squares) add_over_block(move.squares + block.segment.index, squares);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    measure_kernel(const __grid_constant__ Table<Segment> table, double* out, int columns) {
  const Block block = find_block(table, Move{}, blockIdx.x);
  const Stats stats = measure_thread<T>(block, columns > 1, threadIdx.x);
  double* row = out + static_cast<int64_t>(block.segment.index) * columns;
  add_over_block(row, stats.squares);
  if (columns == 1) return;
  add_over_block(row + 1, stats.sum);
  max_over_block(row + 2, stats.max_abs);
  add_over_block(row + 3, stats.zeros);
  add_over_block(row + 4, stats.nonfinite);
}

template <typename Grad, typename Weight>
__global__ void __launch_bounds__(kThreads) step_kernel(const __grid_constant__ Table<Piece> table, const Adam adam) {
  step_thread<Grad, Weight>(find(table, blockIdx.x), adam.with_one_factor(), threadIdx.x);
}

template <typename Weight>
__global__ void __launch_bounds__(kThreads) take_kernel(const __grid_constant__ Table<Piece> table) {
  take_thread<Weight>(find(table, blockIdx.x), threadIdx.x);
}

void check_launch() {
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) throw std::runtime_error(std::string("kernel launch failed: ") + cudaGetErrorString(error));
}

}  // namespace

void move_on_cuda(const Segments& segments, Dtype source, Dtype target, const Move& move, void* stream) {
  void (*kernel)(Table<Segment>, Move) = nullptr;
  visit_dtype(source, [&](auto from) {
    visit_dtype(target, [&](auto to) { kernel = move_kernel<decltype(from), decltype(to)>; });
  });
  for_each_launch(segments, move.rows, [&](const Table<Segment>& table, int blocks) {
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(table, move);
    check_launch();
  });
}

void measure_on_cuda(const Segments& segments, Dtype dtype, double* out, int columns, void* stream) {
  void (*kernel)(Table<Segment>, double*, int) = nullptr;
  visit_dtype(dtype, [&](auto element) { kernel = measure_kernel<decltype(element)>; });
  for_each_launch(segments, 1, [&](const Table<Segment>& table, int blocks) {
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(table, out, columns);
    check_launch();
  });
}

void step_on_cuda(const Pieces& pieces, Dtype grad, const Dtype* weight, const Adam& adam, void* stream) {
  void (*kernel)(Table<Piece>, Adam) = nullptr;
  visit_dtypes(grad, weight, [&](auto g, auto w) { kernel = step_kernel<decltype(g), decltype(w)>; });
  for_each_launch(pieces, 1, [&](const Table<Piece>& table, int blocks) {
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(table, adam);
    check_launch();
  });
}

void take_on_cuda(const Pieces& pieces, Dtype weight, void* stream) {
  void (*kernel)(Table<Piece>) = nullptr;
  visit_dtype(weight, [&](auto w) { kernel = take_kernel<decltype(w)>; });
  for_each_launch(pieces, 1, [&](const Table<Piece>& table, int blocks) {
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(table);
    check_launch();
  });
}

}  // namespace dsx
