// Stands in for csrc/cpu.cpp: runs the CUDA launch table and per-thread bodies, one block and thread at a time.
#include "grid.h"

namespace dsx {

using namespace grid;

template <typename Body>
void for_each_thread(const Segments& segments, const Move& move, Body&& body) {
  for_each_launch(segments, move.rows, [&](const Table<Segment>& table, int blocks) {
    for (int index = 0; index < blocks; ++index) {
      const Block block = find_block(table, move, index);
      for (int thread = 0; thread < kThreads; ++thread) body(block, thread);
    }
  });
}

void move_on_cpu(const Segments& segments, Dtype source, Dtype target, const Move& move) {
  visit_dtype(source, [&](auto from) {
    visit_dtype(target, [&](auto to) {
      for_each_thread(segments, move, [&](const Block& block, int thread) {
        const double squares = move_thread<decltype(from), decltype(to)>(block, move, thread);
        if (move.squares) move.squares[block.segment.index] += squares;
      });
    });
  });
}

void measure_on_cpu(const Segments& segments, Dtype dtype, double* out, int columns) {
  visit_dtype(dtype, [&](auto element) {
    for_each_thread(segments, Move{}, [&](const Block& block, int thread) {
      const Stats stats = measure_thread<decltype(element)>(block, columns > 1, thread);
      if (columns > 1) reinterpret_cast<Stats*>(out)[block.segment.index].merge(stats);
      else out[block.segment.index] += stats.squares;
    });
  });
}

template <typename Body>
void for_each_thread(const Pieces& pieces, Body&& body) {
  for_each_launch(pieces, 1, [&](const Table<Piece>& table, int blocks) {
    for (int index = 0; index < blocks; ++index) {
      for (int thread = 0; thread < kThreads; ++thread) body(find(table, index), thread);
    }
  });
}

void step_on_cpu(const Pieces& pieces, Dtype grad, const Dtype* weight, const Adam& adam) {
  visit_dtypes(grad, weight, [&](auto g, auto w) {
    for_each_thread(pieces, [&](const Found<Piece>& found, int thread) {
      step_thread<decltype(g), decltype(w)>(found, adam.with_one_factor(), thread);
    });
  });
}

void take_on_cpu(const Pieces& pieces, Dtype weight) {
  visit_dtype(weight, [&](auto w) {
    for_each_thread(pieces, [&](const Found<Piece>& found, int thread) { take_thread<decltype(w)>(found, thread); });
  });
}

}  // namespace dsx
