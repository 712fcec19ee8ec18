// The CPU launcher: torch's thread pool shares out the tiles, and each tile is one vector loop.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "adam.h"
#include "plan.h"
#include "simd.h"

namespace dsx {
namespace {

using namespace simd;

constexpr int64_t kTileSize = 1 << 15;

// The processor's own prefetching stops at the end of each page. Any address is safe.
inline void read_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 4096));
}

// Calls `work(item, tile, index)` for each tile of each item, where `index` counts the tiles of all.
template <typename Item, typename Work>
void for_each_tile(const std::vector<Item>& items, int64_t rows, Work&& work) {
  int64_t tiles = 0, elements = 0;
  for (const Item& item : items) {
    tiles += tile_count(item, rows, kTileSize);
    elements += item.numel;
  }
  const auto run = [&](int64_t begin, int64_t end) {
    int64_t first = 0;
    for (auto item = items.begin(); first < end; ++item) {
      const int64_t last = first + tile_count(*item, rows, kTileSize);
      for (int64_t at = std::max(first, begin); at < std::min(last, end); ++at) work(*item, at - first, at);
      first = last;
    }
  };
  if (elements <= 2 * kTileSize) return run(0, tiles);
  torch::stable::parallel_for(0, tiles, ceil_div(tiles, ceil_div(elements, 2 * kTileSize)), run);
}

// Calls `work(segment, tile)` in parallel, then `collect(segment, result)` in order, so that sums
// do not depend on the number of threads.
template <typename Work, typename Collect>
void reduce_tiles(const Segments& segments, const Move& move, Work&& work, Collect&& collect) {
  int64_t tiles = 0;
  for (const Segment& segment : segments) tiles += tile_count(segment, move.rows, kTileSize);
  std::vector<decltype(work(segments[0], Tile{}))> results(tiles);
  for_each_tile(segments, move.rows, [&](const Segment& segment, int64_t tile, int64_t index) {
    results[index] = work(segment, locate(segment, move, tile, kTileSize));
  });
  auto result = results.begin();
  for (const Segment& segment : segments) {
    for (int64_t left = tile_count(segment, move.rows, kTileSize); left; --left) collect(segment, *result++);
  }
}

template <typename Source, typename Target, bool kAccumulate, bool kSquares>
double move_tile(const Segment& segment, const Tile& tile, float scale) {
  const Source* source = static_cast<const Source*>(segment.source) + tile.source_offset;
  Target* target = static_cast<Target*>(segment.target) + tile.target_offset;
  const int count = tile.count;
  Sum squares;
  int at = 0;
#pragma GCC unroll 4
  for (; at + kLanes <= count; at += kLanes) {
    Floats values = load(source + at) * scale;
    if (kAccumulate) values += load(target + at);
    values = store(target + at, values);
    if (kSquares) squares.add_squares(values);
  }
  double total = kSquares ? squares.total() : 0;
  for (; at < count; ++at) {
    float value = scaled(static_cast<float>(source[at]), scale);
    if (kAccumulate) value += static_cast<float>(target[at]);
    target[at] = static_cast<Target>(value);
    const double stored = static_cast<float>(target[at]);
    total += stored * stored;
  }
  std::fill_n(target + count, tile.padding, static_cast<Target>(0.0f));
  return total;
}

template <typename T>
double copy_tile(const Segment& segment, const Tile& tile, float) {
  T* target = static_cast<T*>(segment.target) + tile.target_offset;
  std::memcpy(target, static_cast<const T*>(segment.source) + tile.source_offset, tile.count * sizeof(T));
  std::fill_n(target + tile.count, tile.padding, static_cast<T>(0.0f));
  return 0;
}

template <typename T, bool kDetailed>
Stats measure_tile(const Segment& segment, const Tile& tile) {
  const T* source = static_cast<const T*>(segment.source) + tile.source_offset;
  const int count = tile.count;
  constexpr int kVectors = kDetailed ? 2 : 4;
  Sum squares[4], sum;  // several chains hide the latency of the addition
  Floats max_abs{};
  Mask zeros{}, finite{};  // a true lane is -1
  int at = 0;
  for (; at + kVectors * kLanes <= count; at += kVectors * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      if (i * kLanes * sizeof(T) % 64 == 0) read_ahead(source + at + i * kLanes);
      const Floats values = load_unordered(source + at + i / 2 * 2 * kLanes)[i % 2];
      squares[i].add_squares(values);
      if (!kDetailed) continue;
      const Floats magnitude = (Floats)((Words)values & 0x7FFFFFFF);
      sum.add(values);
      max_abs = magnitude > max_abs ? magnitude : max_abs;
      zeros -= magnitude == 0;
      finite -= magnitude <= FLT_MAX;
    }
  }
  Stats stats{0, sum.total(), 0, 0, static_cast<double>(at)};
  for (int i = 0; i < kVectors; ++i) stats.squares += squares[i].total();
  for (int lane = 0; kDetailed && lane < kLanes; ++lane) {
    stats.merge({0, 0, max_abs[lane], static_cast<double>(zeros[lane]), -static_cast<double>(finite[lane])});
  }
  for (; at < count; ++at) {
    const double value = static_cast<float>(source[at]);
    stats.merge({value * value, value, std::abs(value), value == 0 ? 1.0 : 0.0, std::isfinite(value) ? 0.0 : 1.0});
  }
  return stats;
}

template <typename Weight>
inline Floats masters_of(Floats masters, const Weight* weights) {
  const Floats written = load(weights);
  return rounded<Weight>(masters) == written ? masters : written;
}

// The arguments are copies, so that no store can change them and they stay in registers.
template <typename Grad, typename Weight>
void step_tile(const Adam adam, const Piece piece, int64_t at, int64_t end) {
  constexpr bool kHasWeight = !std::is_same_v<Weight, Absent>;
  const Grad* grad = static_cast<const Grad*>(piece.grad);
  Weight* weight = static_cast<Weight*>(piece.weight);
  for (; at + kLanes <= end; at += kLanes) {
    read_ahead(piece.master + at);
    read_ahead(piece.exp_avg + at);
    read_ahead(piece.exp_avg_sq + at);
    read_ahead(grad + at);
    Floats master = load(piece.master + at), exp_avg = load(piece.exp_avg + at);
    Floats exp_avg_sq = load(piece.exp_avg_sq + at);
    if constexpr (kHasWeight) {
      read_ahead(weight + at);
      if (adam.takes_written) master = masters_of(master, weight + at);
    }
    step<VectorMath>(adam, piece, load(grad + at), master, exp_avg, exp_avg_sq);
    store(piece.master + at, master);
    store(piece.exp_avg + at, exp_avg);
    store(piece.exp_avg_sq + at, exp_avg_sq);
    if constexpr (kHasWeight) store(weight + at, master);
  }
  for (; at < end; ++at) step_element<Grad, Weight>(adam, piece, at);
}

template <typename Weight>
void take_tile(const Piece piece, int64_t at, int64_t end) {
  const Weight* weight = static_cast<const Weight*>(piece.weight);
  for (; at + kLanes <= end; at += kLanes) {
    read_ahead(piece.master + at);
    read_ahead(weight + at);
    const Floats before = load(piece.master + at), after = masters_of(before, weight + at);
    if (any(before != after)) store(piece.master + at, after);  // a line that stays clean is not written back
  }
  for (; at < end; ++at) take_element<Weight>(piece, at);
}

template <typename Work>
void for_each_range(const Pieces& pieces, Work&& work) {
  for_each_tile(pieces, 1, [&](const Piece& piece, int64_t tile, int64_t) {
    work(piece, tile * kTileSize, std::min((tile + 1) * kTileSize, piece.numel));
  });
}

}  // namespace

void step_on_cpu(const Pieces& pieces, Dtype grad, const Dtype* weight, const Adam& adam) {
  void (*kernel)(Adam, Piece, int64_t, int64_t) = nullptr;
  visit_dtypes(grad, weight, [&](auto g, auto w) { kernel = step_tile<decltype(g), decltype(w)>; });
  const Adam constants = adam.with_one_factor();
  for_each_range(pieces, [&](const Piece& piece, int64_t begin, int64_t end) { kernel(constants, piece, begin, end); });
}

void take_on_cpu(const Pieces& pieces, Dtype weight) {
  void (*kernel)(Piece, int64_t, int64_t) = nullptr;
  visit_dtype(weight, [&](auto w) { kernel = take_tile<decltype(w)>; });
  for_each_range(pieces, kernel);
}

void move_on_cpu(const Segments& segments, Dtype source, Dtype target, const Move& move) {
  double (*kernel)(const Segment&, const Tile&, float) = nullptr;
  visit_dtype(source, [&](auto from) {
    visit_dtype(target, [&](auto to) {
      using S = decltype(from);
      using T = decltype(to);
      if (source == target && move.is_verbatim()) kernel = copy_tile<T>;
      else if (move.accumulate) kernel = move.squares ? move_tile<S, T, true, true> : move_tile<S, T, true, false>;
      else kernel = move.squares ? move_tile<S, T, false, true> : move_tile<S, T, false, false>;
    });
  });
  if (!move.squares) {
    return for_each_tile(segments, move.rows, [&](const Segment& segment, int64_t tile, int64_t) {
      kernel(segment, locate(segment, move, tile, kTileSize), move.scale);
    });
  }
  reduce_tiles(
      segments, move, [&](const Segment& segment, const Tile& tile) { return kernel(segment, tile, move.scale); },
      [&](const Segment& segment, double squares) { move.squares[segment.index] += squares; });
}

void measure_on_cpu(const Segments& segments, Dtype dtype, double* out, int columns) {
  Stats (*kernel)(const Segment&, const Tile&) = nullptr;
  visit_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    kernel = columns > 1 ? measure_tile<T, true> : measure_tile<T, false>;
  });
  reduce_tiles(segments, Move{}, kernel, [&](const Segment& segment, const Stats& stats) {
    if (columns > 1) reinterpret_cast<Stats*>(out)[segment.index].merge(stats);
    else out[segment.index] += stats.squares;
  });
}

}  // namespace dsx
