// The order of the device's work, and the accesses that it leaves unordered.
//
// Note [Order]
// Work is computed at once, in the order of the calls, and only counts as asynchronous. Each piece takes the next tick
// of its stream. A clock says, for every stream, up to which tick its work is certain to be over. A stream learns
// that from the events that it waits for, and the host from its own waits. Two accesses to the same bytes, one of them
// a write, are a race unless the later one's stream, or the host, knew that the earlier one was over.
//
// Note [Reuse]
// A caching allocator may hand a freed block to the next allocation on the block's own stream, unless record_stream
// holds it back. So each new block inherits the open accesses of the blocks that were freed on its stream.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace sim {

using StreamId = int64_t;
constexpr StreamId kHost = -1;

// A piece of work: where it stands in its stream, what it is, and which Python lines started it.
struct Step {
  StreamId stream = 0;
  uint32_t tick = 0;
  const char* name = "";
  const char* where = "";
};

// What an event holds.
struct Moment {
  StreamId stream = 0;
  std::vector<uint32_t> clock;
};

// Bytes of a block: one run, repeated along the dimensions that leave gaps.
struct Bytes {
  size_t begin = 0, end = 0, run = 0;
  std::vector<std::pair<size_t, size_t>> repeats;  // count and stride
  bool operator==(const Bytes&) const = default;
};

struct Access {
  Step step;
  Bytes bytes;
  bool written;
  bool inherited = false;  // see Note [Reuse]
};

struct Block {
  ~Block();
  char* data;
  size_t size;
  StreamId stream;  // kHost for pinned memory
  std::vector<Access> open;
  std::vector<StreamId> recorded;
};

struct Use {
  std::shared_ptr<Block> block;
  Bytes bytes;
  bool written;
};

struct Entry {
  const char* kind;
  Step step;
  int64_t bytes = 0;
  std::vector<std::vector<int64_t>> details;
  int64_t host_ns = 0;
};

struct Memory {
  int64_t current = 0, peak = 0;
};

StreamId new_stream();
StreamId& current_stream();  // of this thread
Moment now(StreamId stream);
void stream_wait(StreamId stream, const Moment& moment);
void host_wait(const Moment& moment, const char* reason);
void host_wait_for_device();
bool is_over(const Moment& moment);
int64_t host_waits();

// Takes the stream's next tick, checks the uses, and first fills in any results of collectives among them.
Step start(StreamId stream, const char* name, const std::vector<Use>& uses);
// Adds uses, such as of new results, to work that has started.
void extend(const Step& step, const std::vector<Use>& uses);
// `fill` waits for the peers and writes `results`. It is called when those are first touched, or the host waits.
void postpone(const Step& step, std::vector<Use> results, std::function<void()> fill);
void fill_in_all();

std::shared_ptr<Block> allocate(size_t size, StreamId stream);
void release(Block& block);
void record_stream(Block& block, StreamId stream);
std::shared_ptr<Block> pinned_block_at(const void* address);
Memory memory();
void reset_peak();
extern unsigned char fresh_byte;

void report(const std::string& fault);
std::vector<std::string> take_faults();

bool is_recording();
void start_recording();
std::vector<Entry> stop_recording();
void log(Entry entry);
// The CPU time that a thread spends between these two is the simulator's, and is left out of `host_ns`.
void pause_host_time();
void resume_host_time();

const char* intern(const std::string& text);
const char* python_lines();

}  // namespace sim
