#include "order.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <list>
#include <map>
#include <mutex>
#include <new>
#include <unordered_set>
#include <utility>

namespace sim {
namespace {

using Clock = std::vector<uint32_t>;
using Lock = std::lock_guard<std::recursive_mutex>;
constexpr size_t kAlignment = 64, kMostFaults = 200;

struct Stream {
  Clock clock;
  uint32_t tick = 0;
  std::map<StreamId, Step> freed;  // by stream, the last use of this stream's freed blocks
};

struct Postponed {
  Step step;
  std::vector<Use> results;
  std::function<void()> fill;
};

struct State {
  std::recursive_mutex mutex, filling;  // neither is held while asking for the GIL
  std::vector<Stream> streams{1};
  Clock host;
  std::list<Postponed> postponed;
  std::map<const char*, std::weak_ptr<Block>> pinned;
  Memory memory;
  int64_t host_waits = 0;
  std::vector<std::string> faults;
  std::atomic<bool> recording = false;
  std::atomic<int64_t> host_ns = 0;
  std::vector<Entry> record;
  std::unordered_set<std::string> texts;
};
State& state = *new State;  // tensors are freed until the process ends

uint32_t at(const Clock& clock, StreamId stream) { return size_t(stream) < clock.size() ? clock[stream] : 0; }

void join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

uint32_t advance(StreamId id) {
  Stream& stream = state.streams.at(id);
  stream.clock.resize(std::max<size_t>(stream.clock.size(), id + 1));
  return stream.clock[id] = ++stream.tick;
}

bool knows(StreamId stream, const Step& step) {
  if (step.tick <= at(state.host, step.stream)) return true;
  return stream != kHost && step.tick <= at(state.streams[stream].clock, step.stream);
}

std::vector<size_t> run_starts(const Bytes& bytes) {
  std::vector<size_t> starts{bytes.begin};
  for (const auto& [count, stride] : bytes.repeats) {
    const size_t inner = starts.size();
    for (size_t i = inner; i < inner * count; ++i) starts.push_back(starts[i - inner] + stride);
  }
  std::sort(starts.begin(), starts.end());
  return starts;
}

bool overlap(const Bytes& a, const Bytes& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  const std::vector<size_t> left = run_starts(a), right = run_starts(b);
  for (size_t i = 0, j = 0; i < left.size() && j < right.size();) {
    if (left[i] + a.run <= right[j]) ++i;
    else if (right[j] + b.run <= left[i]) ++j;
    else return true;
  }
  return false;
}

bool covers(const Bytes& outer, const Bytes& inner) {
  return outer.repeats.empty() ? outer.begin <= inner.begin && inner.end <= outer.end : outer == inner;
}

std::string describe(const Step& step, const char* verb) {
  const std::string place = step.stream == kHost ? "the host" : "stream " + std::to_string(step.stream);
  return std::string("\n  ") + verb + " by " + step.name + " on " + place + ", at " + step.where;
}

void report_race(Block& block, const Access& earlier, const Step& step, bool written) {
  const std::string later = describe(step, written ? "then written" : "then read");
  if (!earlier.inherited) {
    const std::string memory = block.stream == kHost ? "pinned" : "device";
    return report("Nothing orders two accesses to " + memory + " memory:" +
                  describe(earlier.step, earlier.written ? "written" : "read") + later);
  }
  report("Freed memory of stream " + std::to_string(block.stream) + " may be reused while it is still in use:" +
         describe(earlier.step, "used") + "\n  then freed and allocated anew" + later);
  if (!knows(block.stream, earlier.step)) state.streams[block.stream].freed.erase(earlier.step.stream);  // told once
}

void check(const Step& step, const Use& use) {
  std::erase_if(use.block->open, [&](const Access& earlier) {
    if (knows(kHost, earlier.step)) return true;
    if (knows(step.stream, earlier.step)) return (use.written || !earlier.written) && covers(use.bytes, earlier.bytes);
    const bool race = (use.written || earlier.written) && overlap(use.bytes, earlier.bytes);
    if (race) report_race(*use.block, earlier, step, use.written);
    return race && earlier.inherited;
  });
  if (step.stream != kHost) use.block->open.push_back({step, use.bytes, use.written});
}

bool overlap(const std::vector<Use>& these, const std::vector<Use>& those) {
  for (const Use& a : these) {
    for (const Use& b : those) {
      if (a.block == b.block && overlap(a.bytes, b.bytes)) return true;
    }
  }
  return false;
}

// Fills in the collectives that are `due`, after those before them on their streams or with the same results.
template <typename Due>
void fill_in(Due due) {
  {
    Lock lock(state.mutex);  // a thread that needs none of them goes on while another waits for the peers
    if (std::none_of(state.postponed.begin(), state.postponed.end(), due)) return;
  }
  Lock filling(state.filling);
  std::map<StreamId, uint32_t> last;
  std::vector<Use> results;
  for (auto item = state.postponed.rbegin(); item != state.postponed.rend(); ++item) {
    if (!last.count(item->step.stream) && !due(*item) && !overlap(item->results, results)) continue;
    last.try_emplace(item->step.stream, item->step.tick);
    results.insert(results.end(), item->results.begin(), item->results.end());
  }
  for (auto item = state.postponed.begin(); !last.empty() && item != state.postponed.end();) {
    const auto limit = last.find(item->step.stream);
    if (limit == last.end() || item->step.tick > limit->second || !item->fill) {
      ++item;
      continue;
    }
    const std::function<void()> fill = std::exchange(item->fill, nullptr);
    const auto erase = c10::make_scope_exit([&] {
      Lock lock(state.mutex);
      item = state.postponed.erase(item);
    });
    fill();
  }
}

void wait_until(const Clock& clock, StreamId stream, const char* reason) {
  const char* where = is_recording() ? python_lines() : "";
  fill_in([&](const Postponed& item) { return item.step.tick <= at(clock, item.step.stream); });
  Lock lock(state.mutex);
  const Clock before = state.host;
  join(state.host, clock);
  bool learned = false;
  for (size_t i = 0; i < clock.size(); ++i) learned |= clock[i] > at(before, i);
  if (!learned) return;
  ++state.host_waits;
  log({"host wait", {stream, stream == kHost ? 0 : at(clock, stream), reason, where}});
}

thread_local int paused = 0;
thread_local int64_t counted_until = 0, counted_in = 0;
std::atomic<int64_t> recordings = 0;

void count_host_time(bool is_the_hosts) {
  if (!state.recording) return;
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  const int64_t ns = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  if (is_the_hosts && counted_in == recordings) state.host_ns += ns - counted_until;
  counted_until = ns;
  counted_in = recordings;
}

}  // namespace

unsigned char fresh_byte = 0xff;  // NaN in every floating-point type

Block::~Block() { std::free(data); }

StreamId new_stream() {
  Lock lock(state.mutex);
  state.streams.emplace_back();
  return state.streams.size() - 1;
}

StreamId& current_stream() {
  thread_local StreamId stream = 0;
  return stream;
}

Moment now(StreamId stream) {
  Lock lock(state.mutex);
  return {stream, state.streams.at(stream).clock};
}

void stream_wait(StreamId stream, const Moment& moment) {
  if (stream == moment.stream) return;
  const char* where = is_recording() ? python_lines() : "";
  Lock lock(state.mutex);
  join(state.streams.at(stream).clock, moment.clock);
  log({"stream wait", {stream, advance(stream), "", where}, 0, {{moment.stream, at(moment.clock, moment.stream)}}});
}

void host_wait(const Moment& moment, const char* reason) { wait_until(moment.clock, moment.stream, reason); }

void host_wait_for_device() {
  Clock all;
  {
    Lock lock(state.mutex);
    for (const Stream& stream : state.streams) all.push_back(stream.tick);
  }
  wait_until(all, kHost, "synchronize");
}

bool is_over(const Moment& moment) {
  Lock lock(state.mutex);
  return at(moment.clock, moment.stream) <= at(state.host, moment.stream);
}

int64_t host_waits() { return state.host_waits; }

Step start(StreamId stream, const char* name, const std::vector<Use>& uses) {
  Step step{stream, 0, name, python_lines()};
  fill_in([&](const Postponed& item) { return overlap(item.results, uses); });
  Lock lock(state.mutex);
  if (stream != kHost) step.tick = advance(stream);
  extend(step, uses);
  return step;
}

void extend(const Step& step, const std::vector<Use>& uses) {
  Lock lock(state.mutex);
  for (const Use& use : uses) check(step, use);
}

void postpone(const Step& step, std::vector<Use> results, std::function<void()> fill) {
  Lock filling(state.filling), lock(state.mutex);
  state.postponed.push_back({step, std::move(results), std::move(fill)});
}

void fill_in_all() {
  fill_in([](const Postponed&) { return true; });
}

std::shared_ptr<Block> allocate(size_t size, StreamId stream) {
  char* data = static_cast<char*>(std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment));
  if (!data) throw std::bad_alloc();
  std::memset(data, fresh_byte, size);
  const std::shared_ptr<Block> block(new Block{data, size, stream});
  Lock lock(state.mutex);
  if (stream == kHost) return state.pinned[data] = block, block;
  auto& freed = state.streams.at(stream).freed;
  std::erase_if(freed, [](const auto& item) { return knows(kHost, item.second); });
  for (const auto& [user, step] : freed) block->open.push_back({step, {0, size, size}, true, true});
  state.memory.peak = std::max(state.memory.peak, state.memory.current += size);
  log({"allocate", {stream}, int64_t(size)});
  return block;
}

void release(Block& block) {
  Lock lock(state.mutex);
  if (block.stream == kHost) return void(state.pinned.erase(block.data));  // torch holds these back by itself
  state.memory.current -= block.size;
  for (const Access& access : block.open) {
    const auto holds_back = [&](StreamId stream) { return knows(stream, access.step); };
    if (access.inherited || std::any_of(block.recorded.begin(), block.recorded.end(), holds_back)) continue;
    Step& last = state.streams[block.stream].freed[access.step.stream];
    if (access.step.tick > last.tick) last = access.step;
  }
  if (!state.recording) return;
  Entry entry{"free", {block.stream}, int64_t(block.size)};
  for (StreamId stream : block.recorded) entry.details.push_back({stream, state.streams[stream].tick});
  log(std::move(entry));
}

void record_stream(Block& block, StreamId stream) {
  Lock lock(state.mutex);
  if (stream != block.stream && !std::count(block.recorded.begin(), block.recorded.end(), stream)) {
    block.recorded.push_back(stream);
  }
}

std::shared_ptr<Block> pinned_block_at(const void* address) {
  Lock lock(state.mutex);
  const auto after = state.pinned.upper_bound(static_cast<const char*>(address));
  const auto block = after == state.pinned.begin() ? nullptr : std::prev(after)->second.lock();
  return block && address < block->data + block->size ? block : nullptr;
}

Memory memory() { return state.memory; }

void reset_peak() {
  Lock lock(state.mutex);
  state.memory.peak = state.memory.current;
}

void report(const std::string& fault) {
  Lock lock(state.mutex);
  auto& faults = state.faults;
  if (faults.size() < kMostFaults && !std::count(faults.begin(), faults.end(), fault)) faults.push_back(fault);
}

std::vector<std::string> take_faults() {
  Lock lock(state.mutex);
  return std::exchange(state.faults, {});
}

bool is_recording() { return state.recording; }

void start_recording() {
  ++recordings;
  state.host_ns = 0;
  state.recording = true;
  count_host_time(false);
}

std::vector<Entry> stop_recording() {
  Lock lock(state.mutex);
  state.recording = false;
  return std::exchange(state.record, {});
}

void log(Entry entry) {
  if (!state.recording) return;
  count_host_time(!paused);
  Lock lock(state.mutex);
  entry.host_ns = state.host_ns;
  state.record.push_back(std::move(entry));
}

void pause_host_time() {
  if (paused++ == 0) count_host_time(true);
}

void resume_host_time() {
  if (--paused == 0) count_host_time(false);
}

const char* intern(const std::string& text) {
  Lock lock(state.mutex);
  return state.texts.insert(text).first->c_str();
}

}  // namespace sim
