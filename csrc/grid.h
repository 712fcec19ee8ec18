// The launch table and the per-thread bodies of the CUDA kernels. Plain C++, so that tests can run them on a CPU.
#pragma once

#include <cfloat>
#include <stdexcept>
#include <type_traits>

#include "plan.h"

namespace dsx::grid {

constexpr int kThreads = 256;
constexpr int kPack = 8;  // elements per access: 16 bytes of a 16-bit type, twice 16 of float
constexpr int kTileSize = kThreads * kPack * 4;
constexpr int kTableSize = 360;  // 16 KB of kernel arguments; CUDA 12.1 allows 32
constexpr int64_t kMaxBlocks = INT32_MAX;

// Travels as the kernel's argument, so a launch needs no copy to the device.
struct Table {
  Segment segments[kTableSize];
  int32_t tile_ends[kTableSize];
  int32_t size;
};

// Calls `launch(table, blocks)` as few times as the table's size allows.
template <typename Launch>
void for_each_launch(const Segments& segments, int64_t rows, Launch&& launch) {
  Table table;
  table.size = 0;
  int64_t blocks = 0;
  for (const Segment& segment : segments) {
    const int64_t tiles = tile_count(segment, rows, kTileSize);
    if (tiles > kMaxBlocks) throw std::runtime_error("a tensor needs more blocks than a grid holds");
    if (table.size == kTableSize || blocks + tiles > kMaxBlocks) {
      launch(table, static_cast<int>(blocks));
      table.size = 0;
      blocks = 0;
    }
    blocks += tiles;
    table.segments[table.size] = segment;
    table.tile_ends[table.size++] = static_cast<int32_t>(blocks);
  }
  if (table.size) launch(table, static_cast<int>(blocks));
}

struct Block {
  const Segment& segment;
  Tile tile;
};

DSX_SHARED Block find_block(const Table& table, const Move& move, int block) {
  const int position = find_segment(table.tile_ends, table.size, block);
  const int first = position ? table.tile_ends[position - 1] : 0;
  return {table.segments[position], locate(table.segments[position], move, block - first, kTileSize)};
}

template <typename T>
struct alignas(16) Line {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

template <typename T>
DSX_SHARED int elements_to_alignment(const T* pointer) {
  return static_cast<int>((-reinterpret_cast<uintptr_t>(pointer) & 15) / sizeof(T));
}

template <typename T>
DSX_SHARED void load_pack(const T* from, bool aligned, float (&pack)[kPack]) {
  if (!aligned) {
    for (int i = 0; i < kPack; ++i) pack[i] = static_cast<float>(from[i]);
    return;
  }
  for (int start = 0; start < kPack; start += Line<T>::kSize) {
    const Line<T> line = *reinterpret_cast<const Line<T>*>(from + start);
    for (int i = 0; i < Line<T>::kSize; ++i) pack[start + i] = static_cast<float>(line.values[i]);
  }
}

// Leaves the rounded values in `pack`.
template <typename T>
DSX_SHARED void store_pack(T* to, float (&pack)[kPack]) {
  for (int start = 0; start < kPack; start += Line<T>::kSize) {
    Line<T> line;
    for (int i = 0; i < Line<T>::kSize; ++i) {
      line.values[i] = static_cast<T>(pack[start + i]);
      pack[start + i] = static_cast<float>(line.values[i]);
    }
    *reinterpret_cast<Line<T>*>(to + start) = line;
  }
}

// Shares `count` elements among a block's threads: packs from where `anchor` is aligned, single elements around them.
template <typename T, typename OnPack, typename OnElement>
DSX_SHARED void stride_over(const T* anchor, int count, int thread, OnPack&& on_pack, OnElement&& on_element) {
  const int head = static_cast<int>(clamp(elements_to_alignment(anchor), 0, count));
  const int tail = count - (count - head) % kPack;
  for (int i = head + thread * kPack; i < tail; i += kThreads * kPack) on_pack(i);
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
        store_pack(target + at, pack);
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

}  // namespace dsx::grid
