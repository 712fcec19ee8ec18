// Checks the arguments, plans the work, and picks a launcher.
#include "operators.h"

#include <torch/csrc/stable/accelerator.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "adam.h"
#include "plan.h"

#ifdef DSX_WITH_CUDA
#define DSX_LAUNCH(device, name, ...) \
  ((device).is_cuda() ? name##_on_cuda(__VA_ARGS__, (device).stream()) : name##_on_cpu(__VA_ARGS__))
#else
#define DSX_LAUNCH(device, name, ...) name##_on_cpu(__VA_ARGS__)
#endif

namespace dsx {
namespace {

using torch::headeronly::ScalarType;

inline void check(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

struct Operand {
  char* data;
  int64_t numel;
  Dtype dtype;
  char* at(int64_t element) const { return data + element * (dtype == Dtype::f32 ? 4 : 2); }
};

// Where one call runs.
class Device {
 public:
  explicit Device(const Array& first) : index_(first.device) {
#ifdef DSX_WITH_CUDA
    if (is_cuda()) guard_.emplace(index_);
#else
    check(!is_cuda(), "the kernels were built without CUDA");
#endif
  }

  bool is_cuda() const { return index_ != kCpu; }

#ifdef DSX_WITH_CUDA
  void* stream() const {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index_, &stream));
    return stream;
  }
#endif

  void* data(const Array& array) const {
    check(array.device == index_, "all tensors must be on one CPU or CUDA device");
    check(array.data || array.numel == 0, "a tensor's storage has been freed");
    return array.data;
  }

  Operand operand(const Array& array) const {
    char* start = static_cast<char*>(data(array));
    if (array.type == ScalarType::Float) return {start, array.numel, Dtype::f32};
    if (array.type == ScalarType::BFloat16) return {start, array.numel, Dtype::bf16};
    check(array.type == ScalarType::Half, "tensors must be float32, bfloat16 or float16");
    return {start, array.numel, Dtype::f16};
  }

 private:
  const int index_;
#ifdef DSX_WITH_CUDA
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
#endif
};

// One call that moves or measures tensors. Nothing of the caller's is written before `move` or `measure`.
class Call {
 public:
  Call(const Array& first, size_t tensors) : device_(first), tensors_(tensors) {}

  Operand input(const Array& array) { return operand(array, inputs_); }
  Operand output(const Array& array) { return operand(array, outputs_); }

  void request_stats(const Array& out, int64_t numel) {
    check(out.type == ScalarType::Double && out.numel == numel, "statistics need a float64 row for each tensor");
    stats_ = static_cast<double*>(device_.data(out));
  }

  void add(const Operand& source, int64_t source_offset, const Operand& target, int64_t target_offset, int64_t numel,
           int64_t chunk, size_t index) {
    if (numel == 0) return;
    Segments& segments = segments_[static_cast<int>(source.dtype)][static_cast<int>(target.dtype)];
    if (segments.empty()) segments.reserve(tensors_ - index);
    segments.push_back({source.at(source_offset), target.at(target_offset), numel, chunk, static_cast<int32_t>(index)});
  }

  void move(Move move) {
    check_no_overlap();
    move.squares = stats_;
    for_each_pair([&](const Segments& segments, Dtype source, Dtype target) {
      DSX_LAUNCH(device_, move, segments, source, target, move);
    });
  }

  void measure(int columns) {
    for_each_pair([&](const Segments& segments, Dtype dtype, Dtype) {
      DSX_LAUNCH(device_, measure, segments, dtype, stats_, columns);
    });
  }

 private:
  struct Range {
    const char *begin, *end;
    bool operator<(const Range& other) const { return begin < other.begin; }
  };

  Operand operand(const Array& array, std::vector<Range>& ranges) {
    const Operand operand = device_.operand(array);
    if (ranges.size() == 1) ranges.reserve(tensors_);
    if (operand.numel) ranges.push_back({operand.data, operand.at(operand.numel)});
    return operand;
  }

  void check_no_overlap() {
    if (!std::is_sorted(outputs_.begin(), outputs_.end())) std::sort(outputs_.begin(), outputs_.end());
    for (size_t i = 1; i < outputs_.size(); ++i) {
      check(outputs_[i - 1].end <= outputs_[i].begin, "the tensors to write overlap each other");
    }
    for (const Range& input : inputs_) {
      const auto next = std::partition_point(outputs_.begin(), outputs_.end(),
                                             [&](const Range& output) { return output.end <= input.begin; });
      check(next == outputs_.end() || input.end <= next->begin, "an input overlaps an output");
    }
  }

  template <typename Launcher>
  void for_each_pair(Launcher&& launcher) {
    for (int source = 0; source < kDtypes; ++source) {
      for (int target = 0; target < kDtypes; ++target) {
        const Segments& segments = segments_[source][target];
        if (!segments.empty()) launcher(segments, static_cast<Dtype>(source), static_cast<Dtype>(target));
      }
    }
  }

  const Device device_;
  const size_t tensors_;
  double* stats_ = nullptr;
  Segments segments_[kDtypes][kDtypes];
  std::vector<Range> inputs_, outputs_;
};

// Plans the move between `tensors` and the rows of `flat`, and returns the length of a row.
int64_t plan_rows(Call& call, const Arrays& tensors, const Array& flat, int64_t rows, bool to_flat) {
  check(rows >= 1, "world_size must be at least 1");
  check(flat.dim == 1 && flat.numel % rows == 0, "the flat tensor must be 1-D and hold whole rows");
  const Operand buffer = to_flat ? call.output(flat) : call.input(flat);
  const int64_t row_length = buffer.numel / rows;
  int64_t column = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Operand piece = to_flat ? call.input(tensors[i]) : call.output(tensors[i]);
    const int64_t chunk = rows == 1 ? piece.numel : ceil_div(piece.numel, rows);
    check(chunk <= row_length - column, "the flat tensor is too short");
    if (to_flat) call.add(piece, 0, buffer, column, piece.numel, chunk, i);
    else call.add(buffer, column, piece, 0, piece.numel, chunk, i);
    column += chunk;
  }
  check(column == row_length, "the flat tensor is too long");
  return row_length;
}

// The rows of the update's table, which is `Piece` in ops/adam.py.
class Rows {
 public:
  struct Place {
    int64_t tensor, offset;
  };
  struct Row {
    int64_t numel;
    Place master, grad, weight;
    bool has_weight() const { return weight.tensor != -1; }
  };

  Rows(const Array& table, const Device& device)
      : rows_(static_cast<const Row*>(table.data)), size_(table.numel / kColumns), device_(device) {
    check(table.device == kCpu && table.type == ScalarType::Long && table.dim == 2 && table.numel % kColumns == 0,
          "the table must have seven int64 columns, on the host");
  }

  int64_t size() const { return size_; }
  const Row& operator[](int64_t row) const { return rows_[row]; }

  Operand find(const Arrays& tensors, Place place, int64_t numel) const {
    check(static_cast<size_t>(place.tensor) < tensors.size(), "a piece names a tensor that is not in the list");
    const Operand whole = device_.operand(tensors[place.tensor]);
    check(numel > 0 && place.offset >= 0 && place.offset <= whole.numel - numel, "a piece lies outside its tensor");
    return {whole.at(place.offset), numel, whole.dtype};
  }

  float* find_state(const Arrays& tensors, const Row& row) const {
    const Operand state = find(tensors, row.master, row.numel);
    check(state.dtype == Dtype::f32, "masters and moments must be float32");
    return reinterpret_cast<float*>(state.data);
  }

 private:
  static constexpr int kColumns = sizeof(Row) / sizeof(int64_t);
  const Row* rows_;
  const int64_t size_;
  const Device& device_;
};

// Neighbours become one piece, so thousands of small parameters cost no more than a large one.
void append(Pieces& pieces, const Piece& piece, Dtype grad, Dtype weight) {
  if (!pieces.empty()) {
    Piece& last = pieces.back();
    const auto follows = [&](const void* before, const void* after, Dtype dtype = Dtype::f32) {
      return !after || Operand{static_cast<char*>(const_cast<void*>(before)), 0, dtype}.at(last.numel) == after;
    };
    if (last.step_size == piece.step_size && last.correction_root == piece.correction_root &&
        follows(last.master, piece.master) && follows(last.exp_avg, piece.exp_avg) &&
        follows(last.exp_avg_sq, piece.exp_avg_sq) && follows(last.grad, piece.grad, grad) &&
        follows(last.weight, piece.weight, weight)) {
      last.numel += piece.numel;
      return;
    }
  }
  pieces.push_back(piece);
}

}  // namespace

void flatten(const Arrays& tensors, const Array& out, int64_t rows, double scale, const std::optional<Array>& squares) {
  Call call(out, tensors.size());
  if (squares) call.request_stats(*squares, tensors.size());
  const int64_t row_length = plan_rows(call, tensors, out, rows, true);
  call.move({rows, 0, row_length, static_cast<float>(scale), false});
}

void unflatten(const Array& flat, const Arrays& tensors, int64_t rows, double scale, bool accumulate) {
  Call call(flat, tensors.size());
  const int64_t row_length = plan_rows(call, tensors, flat, rows, false);
  call.move({rows, row_length, 0, static_cast<float>(scale), accumulate});
}

void transfer(const Arrays& sources, const Arrays& targets, double scale, bool accumulate,
              const std::optional<Array>& squares) {
  check(sources.size() == targets.size(), "each source needs one target");
  if (sources.empty()) return;
  Call call(sources[0], sources.size());
  if (squares) call.request_stats(*squares, sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    const Operand source = call.input(sources[i]), target = call.output(targets[i]);
    check(source.numel == target.numel, "a source and its target differ in size");
    call.add(source, 0, target, 0, source.numel, source.numel, i);
  }
  call.move({1, 0, 0, static_cast<float>(scale), accumulate});
}

void measure(const Arrays& tensors, const Array& out) {
  Call call(out, tensors.size());
  const int columns = out.dim == 1 ? 1 : kStatsColumns;
  call.request_stats(out, tensors.size() * columns);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Operand operand = call.input(tensors[i]);
    call.add(operand, 0, operand, 0, operand.numel, operand.numel, i);
  }
  call.measure(columns);
}

void adam(const Array& table, const Array& steps, const Arrays& masters, const Arrays& exp_avgs,
          const Arrays& exp_avg_sqs, const Arrays& grads, const Arrays& weights, double factor,
          const std::optional<Array>& device_factor, double lr, double beta1, double beta2, double eps,
          double weight_decay, bool decoupled, bool maximize, bool bias_correction, bool takes_written) {
  const Device device(masters.empty() ? table : masters[0]);
  const Rows rows(table, device);
  check(steps.device == kCpu && steps.type == ScalarType::Double && steps.numel == rows.size(),
        "each piece needs a step count, on the host");
  Adam adam{};
  adam.factor = maximize ? -factor : factor;
  adam.decay = decoupled ? 1 - lr * weight_decay : 1;
  adam.penalty = decoupled ? 0 : weight_decay;
  adam.lerp_weight = 1 - beta1;
  adam.lerps_from_grad = adam.lerp_weight >= 0.5f;
  if (adam.lerps_from_grad) adam.lerp_weight -= 1;
  adam.beta2 = beta2;
  adam.one_minus_beta2 = 1 - beta2;
  adam.eps = eps;
  adam.takes_written = takes_written;
  if (device_factor) {
    check(device_factor->type == ScalarType::Float && device_factor->numel == 1, "the factor must be one float32");
    adam.device_factor = static_cast<const float*>(device.data(*device_factor));
  }

  Pieces pieces[kDtypes][kDtypes + 1];  // by the gradient's and the weight's dtype; the last have no weight
  Piece piece{};
  double corrected_step = 0;
  for (int64_t i = 0; i < rows.size(); ++i) {
    const Rows::Row& row = rows[i];
    const double step = static_cast<const double*>(steps.data)[i];
    if (step == 0 || row.numel == 0) continue;
    if (std::exchange(corrected_step, step) != step) {
      piece.step_size = -lr / (bias_correction ? 1 - std::pow(beta1, step) : 1);
      piece.correction_root = bias_correction ? std::sqrt(1 - std::pow(beta2, step)) : 1;
    }
    const Operand grad = rows.find(grads, row.grad, row.numel);
    const Operand weight = row.has_weight() ? rows.find(weights, row.weight, row.numel) : Operand{};
    piece.master = rows.find_state(masters, row);
    piece.exp_avg = rows.find_state(exp_avgs, row);
    piece.exp_avg_sq = rows.find_state(exp_avg_sqs, row);
    piece.grad = grad.data;
    piece.weight = weight.data == static_cast<void*>(piece.master) ? nullptr : weight.data;
    piece.numel = row.numel;
    const int kind = piece.weight ? static_cast<int>(weight.dtype) : kDtypes;
    append(pieces[static_cast<int>(grad.dtype)][kind], piece, grad.dtype, weight.dtype);
  }
  for (int grad = 0; grad < kDtypes; ++grad) {
    for (int kind = 0; kind <= kDtypes; ++kind) {
      if (pieces[grad][kind].empty()) continue;
      const Dtype weight = static_cast<Dtype>(kind);
      DSX_LAUNCH(device, step, pieces[grad][kind], static_cast<Dtype>(grad), kind < kDtypes ? &weight : nullptr, adam);
    }
  }
}

void take_written(const Array& table, const Arrays& masters, const Arrays& weights) {
  const Device device(masters.empty() ? table : masters[0]);
  const Rows rows(table, device);
  Pieces pieces[kDtypes];
  for (int64_t i = 0; i < rows.size(); ++i) {
    const Rows::Row& row = rows[i];
    if (row.numel == 0 || !row.has_weight()) continue;
    const Operand weight = rows.find(weights, row.weight, row.numel);
    const Piece piece{rows.find_state(masters, row), nullptr, nullptr, nullptr, weight.data, row.numel, 0, 0};
    if (piece.weight != piece.master) append(pieces[static_cast<int>(weight.dtype)], piece, {}, weight.dtype);
  }
  for (int weight = 0; weight < kDtypes; ++weight) {
    if (!pieces[weight].empty()) DSX_LAUNCH(device, take, pieces[weight], static_cast<Dtype>(weight));
  }
}

}  // namespace dsx
