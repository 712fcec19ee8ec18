// The CPU launcher: torch's thread pool shares out the tiles, and each tile is one vector loop.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "plan.h"
#include "simd.h"

namespace dsx {
namespace {

using namespace simd;

constexpr int64_t kTileSize = 1 << 15;

// The processor's own prefetching stops at the end of each page. Any address is safe.
inline void read_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 2048));
}

// Calls `work(segment, tile)` in parallel, then `collect(segment, result)` in order, so that sums
// do not depend on the number of threads.
template <typename Work, typename Collect>
void for_each_tile(const Segments& segments, const Move& move, Work&& work, Collect&& collect) {
  std::vector<int64_t> tile_ends(segments.size());
  int64_t tiles = 0, elements = 0;
  for (size_t i = 0; i < segments.size(); ++i) {
    tile_ends[i] = tiles += tile_count(segments[i], move.rows, kTileSize);
    elements += segments[i].numel;
  }
  std::vector<decltype(work(segments[0], Tile{}))> results(tiles);
  const int64_t grain = ceil_div(tiles, ceil_div(elements, 2 * kTileSize));
  torch::stable::parallel_for(0, tiles, grain, [&](int64_t begin, int64_t end) {
    int position = find_segment(tile_ends.data(), static_cast<int>(segments.size()), begin);
    for (int64_t tile = begin; tile < end; ++tile) {
      if (tile == tile_ends[position]) ++position;
      const int64_t first = position ? tile_ends[position - 1] : 0;
      results[tile] = work(segments[position], locate(segments[position], move, tile - first, kTileSize));
    }
  });
  for (size_t position = 0, tile = 0; position < segments.size(); ++position) {
    for (; static_cast<int64_t>(tile) < tile_ends[position]; ++tile) collect(segments[position], results[tile]);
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
  Sum squares[2], sum;  // two chains hide the latency of the addition
  Floats max_abs{};
  Mask zeros{}, finite{};  // a true lane is -1
  int at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    read_ahead(source + at);
    for (int half = 0; half < 2; ++half) {
      const Floats values = load(source + at + half * kLanes);
      squares[half].add_squares(values);
      if (!kDetailed) continue;
      const Floats magnitude = (Floats)((Words)values & 0x7FFFFFFF);
      sum.add(values);
      max_abs = magnitude > max_abs ? magnitude : max_abs;
      zeros -= magnitude == 0;
      finite -= magnitude <= FLT_MAX;
    }
  }
  Stats stats{squares[0].total() + squares[1].total(), sum.total(), 0, 0, static_cast<double>(at)};
  for (int lane = 0; kDetailed && lane < kLanes; ++lane) {
    stats.merge({0, 0, max_abs[lane], static_cast<double>(zeros[lane]), -static_cast<double>(finite[lane])});
  }
  for (; at < count; ++at) {
    const double value = static_cast<float>(source[at]);
    stats.merge({value * value, value, std::abs(value), value == 0 ? 1.0 : 0.0, std::isfinite(value) ? 0.0 : 1.0});
  }
  return stats;
}

}  // namespace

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
  for_each_tile(
      segments, move, [&](const Segment& segment, const Tile& tile) { return kernel(segment, tile, move.scale); },
      [&](const Segment& segment, double squares) {
        if (move.squares) move.squares[segment.index] += squares;
      });
}

void measure_on_cpu(const Segments& segments, Dtype dtype, double* out, int columns) {
  Stats (*kernel)(const Segment&, const Tile&) = nullptr;
  visit_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    kernel = columns > 1 ? measure_tile<T, true> : measure_tile<T, false>;
  });
  for_each_tile(segments, Move{}, kernel, [&](const Segment& segment, const Stats& stats) {
    if (columns > 1) reinterpret_cast<Stats*>(out)[segment.index].merge(stats);
    else out[segment.index] += stats.squares;
  });
}

}  // namespace dsx
