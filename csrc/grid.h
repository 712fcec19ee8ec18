// The launch table and the per-thread bodies of the CUDA kernels. Plain C++, so that tests can run them on a CPU.
#pragma once

#include <cfloat>
#include <stdexcept>
#include <type_traits>

#include "adam.h"
#include "plan.h"

namespace dsx::grid {

constexpr int kThreads = 256;
constexpr int kPack = 8;  // elements per access: 16 bytes of a 16-bit type, twice 16 of float
constexpr int kStatePack = 4;  // in the update, which is mostly floats: a warp then takes whole sectors at once
constexpr int kTileSize = kThreads * kPack * 4;
constexpr int kTableSize = 360;  // up to 22 KB of kernel arguments; CUDA 12.1 allows 32
constexpr int64_t kMaxBlocks = INT32_MAX;

// Travels as the kernel's argument, so a launch needs no copy to the device.
template <typename Item>
struct Table {
  Item items[kTableSize];
  int32_t tile_ends[kTableSize];
  int32_t size;
};

// Calls `launch(table, blocks)` as few times as the table's size allows.
template <typename Item, typename Launch>
void for_each_launch(const std::vector<Item>& items, int64_t rows, Launch&& launch) {
  Table<Item> table;
  table.size = 0;
  int64_t blocks = 0;
  for (const Item& item : items) {
    const int64_t tiles = tile_count(item, rows, kTileSize);
    if (tiles > kMaxBlocks) throw std::runtime_error("a tensor needs more blocks than a grid holds");
    if (table.size == kTableSize || blocks + tiles > kMaxBlocks) {
      launch(table, static_cast<int>(blocks));
      table.size = 0;
      blocks = 0;
    }
    blocks += tiles;
    table.items[table.size] = item;
    table.tile_ends[table.size++] = static_cast<int32_t>(blocks);
  }
  if (table.size) launch(table, static_cast<int>(blocks));
}

template <typename Item>
struct Found {
  const Item& item;
  int tile;
};

template <typename Item>
DSX_SHARED Found<Item> find(const Table<Item>& table, int block) {
  int low = 0, high = table.size - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (block < table.tile_ends[middle]) high = middle;
    else low = middle + 1;
  }
  return {table.items[low], block - (low ? table.tile_ends[low - 1] : 0)};
}

struct Block {
  const Segment& segment;
  Tile tile;
};

DSX_SHARED Block find_block(const Table<Segment>& table, const Move& move, int block) {
  const Found<Segment> found = find(table, block);
  return {found.item, locate(found.item, move, found.tile, kTileSize)};
}

// What one access moves of a pack of `kCount` elements.
template <typename T, int kCount = kPack>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Line {
  static constexpr int kSize = kCount * sizeof(T) < 16 ? kCount : 16 / sizeof(T);
  T values[kSize];
};

template <int kCount = kPack, typename T>
DSX_SHARED int elements_to_alignment(const T* pointer) {
  return static_cast<int>(-reinterpret_cast<uintptr_t>(pointer) % sizeof(Line<T, kCount>) / sizeof(T));
}

template <typename T, int kCount>
DSX_SHARED void load_pack(const T* from, bool aligned, float (&pack)[kCount]) {
  using Unit = Line<T, kCount>;
  if (!aligned) {
    for (int i = 0; i < kCount; ++i) pack[i] = static_cast<float>(from[i]);
    return;
  }
  for (int start = 0; start < kCount; start += Unit::kSize) {
    const Unit line = *reinterpret_cast<const Unit*>(from + start);
    for (int i = 0; i < Unit::kSize; ++i) pack[start + i] = static_cast<float>(line.values[i]);
  }
}

// Leaves the rounded values in `pack`.
template <typename T, int kCount>
DSX_SHARED void store_pack(T* to, bool aligned, float (&pack)[kCount]) {
  using Unit = Line<T, kCount>;
  for (int start = 0; start < kCount; start += Unit::kSize) {
    Unit line;
    for (int i = 0; i < Unit::kSize; ++i) {
      line.values[i] = static_cast<T>(pack[start + i]);
      pack[start + i] = static_cast<float>(line.values[i]);
    }
    if (aligned) *reinterpret_cast<Unit*>(to + start) = line;
    else for (int i = 0; i < Unit::kSize; ++i) to[start + i] = line.values[i];
  }
}

// Shares `count` elements among a block's threads: packs from where `anchor` is aligned, single elements around them.
template <int kCount = kPack, typename T, typename OnPack, typename OnElement>
DSX_SHARED void stride_over(const T* anchor, int count, int thread, OnPack&& on_pack, OnElement&& on_element) {
  const int head = static_cast<int>(clamp(elements_to_alignment<kCount>(anchor), 0, count));
  const int tail = count - (count - head) % kCount;
  for (int i = head + thread * kCount; i < tail; i += kThreads * kCount) on_pack(i);
  if (thread < head) on_element(thread);
  if (thread < count - tail) on_element(tail + thread);
}

template <typename T>
DSX_SHARED void copy_thread(const T* source, T* target, int count, int thread) {
  stride_over(
      target, count, thread,
      [&](int at) {
        for (int start = at; start < at + kPack; start += Line<T>::kSize) {
          Line<T> line;
          if (elements_to_alignment(source + start) == 0) line = *reinterpret_cast<const Line<T>*>(source + start);
          else for (int i = 0; i < Line<T>::kSize; ++i) line.values[i] = source[start + i];
          *reinterpret_cast<Line<T>*>(target + start) = line;
        }
      },
      [&](int at) { target[at] = source[at]; });
}

// Returns the sum of squares of what this thread stored, if the move asks for it.
template <typename Source, typename Target>
DSX_SHARED double move_thread(const Block& block, const Move& move, int thread) {
  const Source* source = static_cast<const Source*>(block.segment.source) + block.tile.source_offset;
  Target* target = static_cast<Target*>(block.segment.target) + block.tile.target_offset;
  for (int i = thread; i < block.tile.padding; i += kThreads) target[block.tile.count + i] = static_cast<Target>(0.0f);
  if constexpr (std::is_same_v<Source, Target>) {
    if (move.is_verbatim()) {
      copy_thread(source, target, block.tile.count, thread);
      return 0;
    }
  }
  double squares = 0;
  stride_over(
      target, block.tile.count, thread,
      [&](int at) {
        float pack[kPack];
        load_pack(source + at, elements_to_alignment(source + at) == 0, pack);
        for (int i = 0; i < kPack; ++i) pack[i] = scaled(pack[i], move.scale);
        if (move.accumulate) {
          float previous[kPack];
          load_pack(target + at, true, previous);
          for (int i = 0; i < kPack; ++i) pack[i] += previous[i];
        }
        store_pack(target + at, true, pack);
        if (move.squares) {
          for (int i = 0; i < kPack; ++i) squares += static_cast<double>(pack[i]) * pack[i];
        }
      },
      [&](int at) {
        float value = scaled(static_cast<float>(source[at]), move.scale);
        if (move.accumulate) value += static_cast<float>(target[at]);
        const Target rounded = static_cast<Target>(value);
        target[at] = rounded;
        squares += static_cast<double>(static_cast<float>(rounded)) * static_cast<float>(rounded);
      });
  return squares;
}

template <typename T>
DSX_SHARED Stats measure_thread(const Block& block, bool detailed, int thread) {
  const T* source = static_cast<const T*>(block.segment.source) + block.tile.source_offset;
  double squares = 0, sum = 0;
  float max_abs = 0;
  int zeros = 0, nonfinite = 0;
  const auto take = [&](float value) {
    squares += static_cast<double>(value) * value;
    if (!detailed) return;
    const float magnitude = value < 0 ? -value : value;
    sum += value;
    max_abs = magnitude > max_abs ? magnitude : max_abs;
    zeros += value == 0;
    nonfinite += !(magnitude <= FLT_MAX);
  };
  stride_over(
      source, block.tile.count, thread,
      [&](int at) {
        float pack[kPack];
        load_pack(source + at, true, pack);
        for (int i = 0; i < kPack; ++i) take(pack[i]);
      },
      [&](int at) { take(static_cast<float>(source[at])); });
  return {squares, sum, max_abs, static_cast<double>(zeros), static_cast<double>(nonfinite)};
}

using StatePack = float[kStatePack];

template <typename T>
DSX_SHARED void load_state(const T* from, StatePack& pack) {
  load_pack(from, elements_to_alignment<kStatePack>(from) == 0, pack);
}

template <typename T>
DSX_SHARED void store_state(T* to, StatePack& pack) {
  store_pack(to, elements_to_alignment<kStatePack>(to) == 0, pack);
}

// Returns whether any master changed.
template <typename Weight>
DSX_SHARED bool take_pack(const Piece& piece, int64_t at, StatePack& master) {
  StatePack weight;
  load_state(static_cast<const Weight*>(piece.weight) + at, weight);
  bool changed = false;
  for (int i = 0; i < kStatePack; ++i) {
    const float taken = master_of<Weight>(master[i], weight[i]);
    changed |= taken != master[i];
    master[i] = taken;
  }
  return changed;
}

template <typename OnPack, typename OnElement>
DSX_SHARED void stride_over_piece(const Found<Piece>& found, int thread, OnPack&& on_pack, OnElement&& on_element) {
  const int64_t start = static_cast<int64_t>(found.tile) * kTileSize;
  stride_over<kStatePack>(
      found.item.master + start, static_cast<int>(clamp(found.item.numel - start, 0, kTileSize)), thread,
      [&](int at) { on_pack(start + at); }, [&](int at) { on_element(start + at); });
}

template <typename Grad, typename Weight>
DSX_SHARED void step_thread(const Found<Piece>& found, const Adam& adam, int thread) {
  constexpr bool kHasWeight = !std::is_same_v<Weight, Absent>;
  const Piece piece = found.item;
  stride_over_piece(
      found, thread,
      [&](int64_t at) {
        StatePack grad, master, exp_avg, exp_avg_sq;
        load_pack(piece.master + at, true, master);
        load_state(piece.exp_avg + at, exp_avg);
        load_state(piece.exp_avg_sq + at, exp_avg_sq);
        load_state(static_cast<const Grad*>(piece.grad) + at, grad);
        if constexpr (kHasWeight) {
          if (adam.takes_written) take_pack<Weight>(piece, at, master);
        }
        for (int i = 0; i < kStatePack; ++i) {
          step<ScalarMath>(adam, piece, grad[i], master[i], exp_avg[i], exp_avg_sq[i]);
        }
        store_pack(piece.master + at, true, master);
        store_state(piece.exp_avg + at, exp_avg);
        store_state(piece.exp_avg_sq + at, exp_avg_sq);
        if constexpr (kHasWeight) store_state(static_cast<Weight*>(piece.weight) + at, master);
      },
      [&](int64_t at) { step_element<Grad, Weight>(adam, piece, at); });
}

template <typename Weight>
DSX_SHARED void take_thread(const Found<Piece>& found, int thread) {
  const Piece piece = found.item;
  stride_over_piece(
      found, thread,
      [&](int64_t at) {
        StatePack master;
        load_pack(piece.master + at, true, master);
        if (take_pack<Weight>(piece, at, master)) store_pack(piece.master + at, true, master);
      },
      [&](int64_t at) { take_element<Weight>(piece, at); });
}

}  // namespace dsx::grid
