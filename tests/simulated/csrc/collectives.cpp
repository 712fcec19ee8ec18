// Collectives with NCCL's rules.
//
// Note [Mail]
// Starting a collective posts a message to each peer through the rendezvous store, which waits for nobody. The peers'
// messages are fetched only when the result is touched or the host waits. Each begins with a description of the call,
// so ranks whose sequences differ get an error where NCCL would hang or mix their data.
#include "collectives.h"

#include <c10/core/StreamGuard.h>

#include <cstring>
#include <map>

#include "device.h"

namespace sim {
namespace {

using c10d::ReduceOp;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Message = std::vector<uint8_t>;
// From the host's views of a call's tensors, the parts that go to a rank, or come from it.
using Parts = std::function<Tensors(const Tensors&, int rank)>;

constexpr size_t kLongestPacket = 4 << 20;  // the store refuses 8 MiB

Tensors whole(const Tensors& tensors, int) { return tensors; }
Tensors one_each(const Tensors& tensors, int rank) { return {tensors.at(rank)}; }

Parts only(int root) {
  return [root](const Tensors& tensors, int rank) { return rank == root ? tensors : Tensors(); };
}

struct Call {
  const char* name;
  Tensors inputs;
  Parts sent;
  Tensors outputs;
  Parts received;
  std::string description;  // what must be equal on all ranks
  std::optional<ReduceOp::RedOpType> reduction;
  int root = -1;
};

void combine(const at::Tensor& total, const at::Tensor& part, ReduceOp::RedOpType reduction) {
  if (reduction == ReduceOp::MAX) total.copy_(total.maximum(part));
  else if (reduction == ReduceOp::MIN) total.copy_(total.minimum(part));
  else if (reduction == ReduceOp::PRODUCT) total.mul_(part);
  else total.add_(part);
}

std::string summary(const Tensors& tensors) {
  std::string text;
  for (const at::Tensor& tensor : tensors) text += c10::str(" ", tensor.numel(), " x ", tensor.scalar_type());
  return text;
}

Message pack(const std::string& description, const Tensors& parts) {
  Message message(description.c_str(), description.c_str() + description.size() + 1);
  for (const at::Tensor& part : parts) {
    const auto* data = static_cast<const uint8_t*>(part.const_data_ptr());
    message.insert(message.end(), data, data + part.nbytes());
  }
  return message;
}

struct Mailbox {
  void post(const std::string& lane, int peer, const Message& message) const {
    for (size_t at = 0; at <= message.size(); at += kLongestPacket) {  // a short packet ends the message
      Message packet(message.begin() + at, message.begin() + std::min(at + kLongestPacket, message.size()));
      packet.push_back(0);
      store->set(next_key(lane, rank, peer), packet);
    }
  }

  Message fetch(const std::string& lane, int peer, const std::string& description) const {
    Message message;
    for (size_t length = kLongestPacket; length == kLongestPacket;) {
      const std::string key = next_key(lane, peer, rank);
      try {
        store->wait({key}, timeout);
      } catch (const c10::DistError&) {
        fail(c10::str("Rank ", peer, " of the group never started ", description, "."));
      }
      const Message packet = store->get(key);
      store->deleteKey(key);
      length = packet.size() - 1;
      message.insert(message.end(), packet.begin(), packet.end() - 1);
    }
    return message;
  }

  // Not the store's queues, whose old waits wake later ones.
  std::string next_key(const std::string& lane, int sender, int receiver) const {
    const std::string route = c10::str(lane, "/", sender, "/", receiver, "/");
    return route + std::to_string((*packets)[route]++);
  }

  [[noreturn]] static void fail(const std::string& fault) {
    report(fault);
    C10_THROW_ERROR(DistBackendError, fault);
  }

  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  std::chrono::milliseconds timeout;
  std::shared_ptr<std::map<std::string, uint64_t>> packets = std::make_shared<std::map<std::string, uint64_t>>();
};

class Work final : public c10d::Work {
 public:
  Work(Moment end, Tensors held, Tensors results, bool blocks_host)
      : end_(std::move(end)), held_(std::move(held)), blocks_host_(blocks_host) {
    for (const at::Tensor& result : results) results_.emplace_back(result.getIntrusivePtr());
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (blocks_host_ || timeout != kNoTimeout) host_wait(now(current_stream()), blocks_host_ ? "barrier" : "Work.wait");
    return true;
  }

  void synchronize() override {
    stream_wait(current_stream(), end_);
    held_.clear();
  }

  bool isCompleted() override { return is_over(end_); }
  bool holds_tensors() { return !held_.empty() && !isCompleted(); }

  Tensors result() override {
    Tensors alive;
    for (const auto& result : results_) {
      if (auto tensor = result.lock()) alive.emplace_back(std::move(tensor));
    }
    return alive;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::StreamGuard on_group_stream(c10::Stream(c10::Stream::UNSAFE, kDevice, end_.stream));
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{kDevice});
    future->markCompleted(result());
    return future;
  }

 private:
  const Moment end_;
  Tensors held_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> results_;
  const bool blocks_host_;
};

class Backend final : public c10d::Backend {
 public:
  Backend(Mailbox mailbox, int size) : c10d::Backend(mailbox.rank, size), mailbox_(std::move(mailbox)) {}

  const std::string getBackendName() const override { return "simulated"; }
  void setTimeout(std::chrono::milliseconds timeout) override { mailbox_.timeout = timeout; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), mailbox_.timeout);
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return started_; }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const int root = options.rootRank;
    const Parts to_others = [root](const Tensors& all, int rank) { return rank == root ? Tensors() : all; };
    return run({"broadcast", rank_ == root ? tensors : Tensors(), to_others, rank_ == root ? Tensors() : tensors,
                only(root), summary(tensors), {}, root});
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run({"all_reduce", tensors, whole, tensors, whole, summary(tensors), options.reduceOp.op_});
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const int root = options.rootRank;
    return run({"reduce", tensors, only(root), rank_ == root ? tensors : Tensors(), whole, summary(tensors),
                options.reduceOp.op_, root});
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return run({"all_gather", inputs, whole, outputs.at(0), one_each, summary(outputs.at(0))});
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    check_rows(outputs, inputs);
    return run({"all_gather", inputs, whole, outputs, rows(), summary(outputs)});
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return run({"reduce_scatter", inputs.at(0), one_each, outputs, whole, summary(inputs.at(0)), options.reduceOp.op_});
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    check_rows(inputs, outputs);
    return run({"reduce_scatter", inputs, rows(), outputs, whole, summary(inputs), options.reduceOp.op_});
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const int root = options.rootRank;
    if (rank_ == root) return run({"gather", inputs, only(root), outputs.at(0), one_each, summary(inputs), {}, root});
    return run({"gather", inputs, only(root), {}, whole, summary(inputs), {}, root});
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    const int root = options.rootRank;
    if (rank_ == root) return run({"scatter", inputs.at(0), one_each, outputs, only(root), summary(outputs), {}, root});
    return run({"scatter", {}, whole, outputs, only(root), summary(outputs), {}, root});
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions&) override {
    return run({"all_to_all", {input}, splits(input, input_splits), {output}, splits(output, output_splits)});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    return run({"all_to_all", inputs, one_each, outputs, one_each});
  }

  WorkPtr barrier(const c10d::BarrierOptions&) override { return run({"barrier", {}, whole, {}, whole}); }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return run({"send", tensors, whole, {}, whole, summary(tensors)}, {peer}, {});
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return run({"send", {}, whole, tensors, whole, summary(tensors)}, {}, {peer});
  }

 private:
  Parts rows() const {
    return [size = size_](const Tensors& tensors, int rank) {
      Tensors parts;
      for (const at::Tensor& flat : tensors) parts.push_back(flat.view({size, flat.numel() / size})[rank]);
      return parts;
    };
  }

  Parts splits(const at::Tensor& tensor, std::vector<int64_t> lengths) const {
    if (lengths.empty()) return rows();
    for (int64_t& length : lengths) length *= tensor.numel() / std::max<int64_t>(tensor.size(0), 1);
    return [lengths](const Tensors& flat, int rank) { return Tensors{flat[0].split_with_sizes(lengths).at(rank)}; };
  }

  void check_rows(const Tensors& full, const Tensors& rows) const {
    for (size_t i = 0; i < full.size(); ++i) {
      TORCH_CHECK_TYPE(full[i].dtype() == rows.at(i).dtype(), "The input and the output must have the same type");
      TORCH_CHECK_VALUE(full[i].numel() == size_ * rows[i].numel(), "One tensor must be world_size times the other");
    }
  }

  static Tensors flat_on_host(const Tensors& tensors) {
    Tensors flat;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(tensor.is_privateuseone(), "Tensors must be on the device");
      TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
      TORCH_CHECK_TYPE(tensor.scalar_type() != at::kShort, "NCCL has no type for int16");
      flat.push_back(on_host(tensor).as_strided({tensor.numel()}, {1}));
    }
    return flat;
  }

  WorkPtr run(const Call& call) {
    std::vector<int> everyone(size_);
    std::iota(everyone.begin(), everyone.end(), 0);
    return run(call, everyone, everyone);
  }

  WorkPtr run(const Call& call, const std::vector<int>& readers, const std::vector<int>& writers) {
    std::erase_if(unwaited_, [](const auto& work) { return !work->holds_tensors(); });
    Inside inside;
    const auto reduction = call.reduction;
    TORCH_CHECK_VALUE(!reduction || *reduction <= ReduceOp::MAX, "Only sums, means, products and extremes are reduced");
    const Tensors inputs = flat_on_host(call.inputs), outputs = flat_on_host(call.outputs);
    const bool is_collective = !readers.empty() && !writers.empty();
    const int peer = is_collective ? rank_ : readers.empty() ? writers[0] : readers[0];
    const std::string lane = is_collective ? "collectives" : "sends";
    std::string description = call.name + call.description;
    if (reduction) description += c10::str(", operation ", int(*reduction));
    if (call.root >= 0) description += c10::str(", root ", call.root);

    if (!streams_.count(peer)) streams_[peer] = new_stream();
    const StreamId stream = streams_[peer];
    std::vector<Use> uses, results;
    for (const at::Tensor& tensor : call.inputs) add_use(uses, tensor, false);
    for (const at::Tensor& tensor : call.outputs) add_use(results, tensor, true);
    stream_wait(stream, now(current_stream()));
    const Step step = start(stream, call.name, uses);
    extend(step, results);
    started_ += is_collective;
    log({"collective", step, std::max(total_bytes(inputs), total_bytes(outputs)), {{size_}}});

    for (int reader : readers) {
      if (reader != rank_ && mailbox_.store) mailbox_.post(lane, reader, pack(description, call.sent(inputs, reader)));
    }
    const Message own = pack(description, call.sent(inputs, rank_));
    postpone(step, std::move(results), [=, mailbox = mailbox_, received = call.received] {
      Inside inside;
      const bool alone = !mailbox.store;
      for (int writer : writers) {
        const bool is_own = alone || writer == mailbox.rank;
        const Message fetched = is_own ? Message() : mailbox.fetch(lane, writer, description + " at " + step.where);
        const Message& message = is_own ? own : fetched;
        const Tensors targets = received(outputs, writer);
        const char* theirs = reinterpret_cast<const char*>(message.data());
        if (theirs != description || message.size() != description.size() + 1 + total_bytes(targets)) {
          if (alone) continue;
          Mailbox::fail(c10::str("The ranks' collectives differ: rank ", writer, " of the group started ", theirs,
                                 " where rank ", mailbox.rank, " started ", description, " at ", step.where));
        }
        const uint8_t* data = message.data() + description.size() + 1;
        for (const at::Tensor& target : targets) {
          const bool adds = reduction && writer != writers[0];
          const at::Tensor part = adds ? at::empty_like(target) : target;
          if (part.numel()) std::memcpy(part.data_ptr(), data, part.nbytes());
          if (adds) combine(target, part, *reduction);
          if (alone && reduction == ReduceOp::SUM) target.copy_(target * int64_t(writers.size()));
          data += part.nbytes();
        }
        if (alone && reduction) return;
      }
      if (reduction == ReduceOp::AVG) {
        for (const at::Tensor& output : outputs) output.copy_(output / int64_t(writers.size()));
      }
    });

    Tensors held = call.inputs;
    held.insert(held.end(), call.outputs.begin(), call.outputs.end());
    const bool is_barrier = call.name == std::string("barrier");
    return unwaited_.emplace_back(c10::make_intrusive<Work>(now(stream), std::move(held), call.outputs, is_barrier));
  }

  static int64_t total_bytes(const Tensors& tensors) {
    int64_t bytes = 0;
    for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
    return bytes;
  }

  Mailbox mailbox_;
  std::map<int, StreamId> streams_;  // this rank's is for collectives, a peer's for sends
  std::vector<c10::intrusive_ptr<Work>> unwaited_;
  uint64_t started_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                               std::chrono::milliseconds timeout) {
  return c10::make_intrusive<Backend>(Mailbox{std::move(store), rank, timeout}, size);
}

}  // namespace sim
