// Memory, streams and events.
#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <chrono>
#include <cstring>

namespace sim {
namespace {

using Owner = std::shared_ptr<Block>;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void drop(void* owner) { delete static_cast<Owner*>(owner); }

// By address. Copy-on-write takes only memory whose context is its address, and then puts its own in that place.
std::mutex& blocks_mutex = *new std::mutex;
auto& blocks = *new std::unordered_map<const void*, Owner>;

void release_at(void* address) {
  std::unique_lock lock(blocks_mutex);
  const Owner block = std::move(blocks.extract(address).mapped());
  lock.unlock();
  release(*block);
}

c10::DataPtr own(size_t size, StreamId stream, c10::Device device) {
  if (size == 0) return {nullptr, device};
  const Owner block = allocate(size, stream);
  std::lock_guard lock(blocks_mutex);
  blocks[block->data] = block;
  return {block->data, block->data, release_at, device};
}

Owner block_of(const c10::DataPtr& pointer) {
  if (pointer.get_deleter() == release_at || c10::impl::cow::is_cow_data_ptr(pointer)) {
    std::lock_guard lock(blocks_mutex);
    if (const auto found = blocks.find(pointer.get()); found != blocks.end()) return found->second;
  }
  return pinned_block_at(pointer.get());
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override { return own(size, current_stream(), kDevice); }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    if (c10::impl::cow::is_cow_data_ptr(pointer)) return;  // as CUDA's allocator does
    if (const Owner block = block_of(pointer)) record_stream(*block, stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes[0], &stats.reserved_bytes[0]}) {
      bytes->current = memory().current;
      bytes->peak = memory().peak;
    }
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { reset_peak(); }
} device_allocator;

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return own(std::max<size_t>(size, 1), kHost, c10::kCPU); }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
} pinned_allocator;

struct Event {
  Moment moment;
  std::chrono::steady_clock::time_point time;
};

// The device is taken to be as far behind as it may be, so a query says no. But a loop of queries is a wait.
bool poll(const Moment& moment) {
  constexpr int kQueriesInALoop = 1000;
  thread_local Moment polled, current;
  thread_local int queries = 0;
  if (is_over(moment)) return true;
  const Moment position = now(current_stream());
  queries = polled.clock == moment.clock && current.clock == position.clock ? queries + 1 : 0;
  polled = moment;
  current = position;
  if (queries == kQueriesInALoop) host_wait(moment, "a loop of queries");
  return is_over(moment);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream wrap(StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static Event& event(void* handle) { return *static_cast<Event*>(handle); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override { host_wait_for_device(); }

  c10::Stream getStream(c10::Device) const override { return wrap(current_stream()); }
  c10::Stream getDefaultStream(c10::Device) const override { return wrap(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return wrap(new_stream()); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return wrap(new_stream()); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrap(std::exchange(current_stream(), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return poll(now(stream.id())); }
  void synchronizeStream(const c10::Stream& stream) const override {
    host_wait(now(stream.id()), "Stream.synchronize");
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*handle) *handle = new Event;
    event(*handle) = {now(stream.id()), std::chrono::steady_clock::now()};
  }
  void block(void* handle, const c10::Stream& stream) const override {
    if (handle) stream_wait(stream.id(), event(handle).moment);
  }
  bool queryEvent(void* handle) const override { return !handle || poll(event(handle).moment); }
  void synchronizeEvent(void* handle) const override {
    if (handle) host_wait(event(handle).moment, "Event.synchronize");
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event(second).time - event(first).time).count();
  }
  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(handle); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* address) const override { return pinned_block_at(address) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DataPtr resized = device_allocator.allocate(size);
    if (const size_t kept = std::min(size, storage.nbytes())) {
      const Bytes bytes{0, kept, kept};
      const std::vector<Use> uses{{block_of(storage.data_ptr()), bytes, false}, {block_of(resized), bytes, true}};
      log({"kernel", start(current_stream(), "resize_", uses), int64_t(2 * kept)});
      std::memcpy(resized.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};

Bytes bytes_of(const at::Tensor& tensor, const Block& block) {
  const size_t item = tensor.element_size();
  Bytes bytes{size_t(static_cast<const char*>(tensor.const_data_ptr()) - block.data), 0, item};
  if (tensor.is_non_overlapping_and_dense()) {
    bytes.run *= tensor.numel();
  } else {
    std::vector<std::pair<size_t, size_t>> dimensions;
    for (int64_t i = 0; i < tensor.dim(); ++i) dimensions.emplace_back(tensor.stride(i) * item, tensor.size(i));
    std::sort(dimensions.begin(), dimensions.end());
    for (const auto& [stride, count] : dimensions) {
      if (stride <= bytes.run) bytes.run += (count - 1) * stride;
      else if (count > 1) bytes.repeats.emplace_back(count, stride);
    }
  }
  bytes.end = bytes.begin + bytes.run;
  for (const auto& [count, stride] : bytes.repeats) bytes.end += (count - 1) * stride;
  return bytes;
}

at::Tensor empty_in_format(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                           std::optional<at::Device>, std::optional<bool> pinned,
                           std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_generic(sizes, &device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return empty(sizes, strides, c10::dtype_or_default(dtype));
}

void record_tensor(at::Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

at::Tensor& set_empty(at::Tensor& tensor) { return tensor.set_(empty({0}, {1}, tensor.scalar_type())); }

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty_in_format);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_tensor);
  library.impl("set_", set_empty);
}

}  // namespace

at::Tensor empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kKeys, dtype);
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  const c10::DataPtr& pointer = tensor.storage().data_ptr();
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::DataPtr(pointer.get(), new Owner(block_of(pointer)), drop, c10::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                        tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void add_use(std::vector<Use>& uses, const at::Tensor& tensor, bool written) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.numel() == 0) return;
  if (!tensor.is_cpu() && !tensor.is_privateuseone()) return;
  const Owner block = block_of(written ? tensor.storage().mutable_data_ptr() : tensor.storage().data_ptr());
  if (!block && tensor.is_cpu()) return;
  TORCH_CHECK(block, "An illegal memory access: the storage of a tensor of shape ", tensor.sizes(), " has been freed");
  uses.push_back({block, bytes_of(tensor, *block), written});
  TORCH_CHECK(uses.back().bytes.end <= block->size, "An illegal memory access: a tensor is larger than its storage");
}

}  // namespace sim
