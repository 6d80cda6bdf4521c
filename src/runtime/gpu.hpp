// The seam to the GPU vendor. cuda/ implements it, or cpu/no_gpu.cpp in a build without
// CUDA. Failures throw ErrorCode::system. Unless a call names a device, it acts on that of the
// enclosing DeviceScope.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/device.hpp"
#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail::gpu {

struct Properties {
  std::string name;
  std::string uuid;  ///< Equal in every process that sees this GPU, whatever its index there.
  int sm_count = 0;
};

const Properties& properties(int device);

/// While it lives, this thread's calls, and UCX's on it, are not refused because another thread
/// captures a graph, and do not spoil that capture. Does nothing where there is no GPU.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() noexcept;
  ~RelaxedCaptureScope();  // NOLINT(performance-trivially-destructible): only without CUDA.
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope(RelaxedCaptureScope&&) = delete;
  RelaxedCaptureScope& operator=(RelaxedCaptureScope&&) = delete;

 private:
  [[maybe_unused]] int previous_ = 0;
};

/// Makes a device current for good, on a thread of our own.
void select(int device);

/// Makes a device current for this thread. A thread that had none keeps it afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();  // NOLINT(performance-trivially-destructible): only without CUDA.
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  DeviceScope(DeviceScope&&) = delete;
  DeviceScope& operator=(DeviceScope&&) = delete;

 private:
  void* previous_ = nullptr;
};

void* allocate(std::size_t bytes);
void deallocate(void* memory) noexcept;
/// Host memory that every GPU can address.
void* allocate_pinned(std::size_t bytes);
void deallocate_pinned(void* memory) noexcept;
void copy_async(void* to, const void* from, std::size_t bytes, Stream stream);

/// Lets every GPU address host memory. All threads' launches stall meanwhile.
void pin(void* memory, std::size_t bytes);
void unpin(void* memory) noexcept;

/// One registration of host memory. A kernel may run over into the next, but DMA may not.
struct PinnedRange {
  std::uintptr_t start = 0;
  std::uintptr_t stop = 0;
  std::uintptr_t shift = 0;  ///< Added to a host address, it gives the GPU's.
};

std::optional<PinnedRange> pinned_around(std::uintptr_t address);
/// The device through which host memory was pinned, if it was. Needs no scope.
std::optional<int> pinned_through(std::uintptr_t address);
/// Copies in any order. The lists are only read during the call. Not on the default stream.
void copy_batch(void** to, void** from, std::size_t* sizes, std::size_t count, Stream stream);
/// `word` is in pinned memory. The wait is for `value` or a later one, as the word wraps around.
void write_word(Stream stream, std::uint32_t* word, std::uint32_t value);
void wait_for_word(Stream stream, const std::uint32_t* word, std::uint32_t value);

/// A stream of high priority that does not wait for the default one.
Stream create_stream();
void destroy(Stream stream) noexcept;
int device_of(Stream stream);
/// CUDA has three handles for default streams: 0, 1 and 2.
inline bool is_default(Stream stream) {
  return reinterpret_cast<std::uintptr_t>(stream.handle) <= 2;
}
bool idle(Stream stream);
/// Tells apart the graph captures that streams are in; 0 for none.
std::uint64_t capture_id(Stream stream);
inline bool capturing(Stream stream) { return capture_id(stream) != 0; }
void synchronize(Stream stream);

/// Some of a GPU's SMs, and a stream whose kernels run only on them while `owner` lives.
struct Partition {
  std::uint32_t sm_count = 0;
  Stream stream;
  std::shared_ptr<void> owner;
};

/// Cuts all of a GPU into `count` parts, equal but for the last, which takes what is left. With
/// `split_sm_groups` the cuts may go through the groups of SMs that run a cluster.
std::vector<Partition> partition(int device, int count, bool split_sm_groups);

struct Event {
  void* handle = nullptr;
};

Event create_event(bool timed = false);
void destroy(Event event) noexcept;
void record(Event event, Stream stream);
/// Also true of an event that was never recorded.
bool reached(Event event);
void synchronize(Event event);
void wait(Stream stream, Event event);
double seconds_between(Event start, Event stop);

struct Allocation {
  std::uintptr_t base = 0;
  std::size_t bytes = 0;
};

Allocation allocation_of(std::uintptr_t address);
/// A handle by which another process on this host can map the allocation.
std::string export_allocation(Allocation allocation);
Allocation import_allocation(const std::string& handle);
void close_import(Allocation allocation, int device) noexcept;

/// A virtual-memory allocation has no such handle. It consists of segments, each of which is an
/// `Allocation` of its own, and is shared as a file descriptor.
bool is_segment(std::uintptr_t address);
UniqueFd export_segment(Allocation segment);

/// Another process's segments, mapped one after the other so that `device` can read them.
class SegmentRange {
 public:
  SegmentRange(std::size_t bytes, int device);
  ~SegmentRange();
  SegmentRange(const SegmentRange&) = delete;
  SegmentRange& operator=(const SegmentRange&) = delete;
  SegmentRange(SegmentRange&&) = delete;
  SegmentRange& operator=(SegmentRange&&) = delete;

  void append(const UniqueFd& segment, std::size_t bytes);
  /// After the last segment.
  [[nodiscard]] Allocation open() const;

 private:
  [[maybe_unused]] int device_;
  Allocation whole_;
  std::vector<Allocation> mapped_;
};

/// Whether kernels on one GPU can read another's memory.
bool can_reach(int reader, int owner);
/// Lets the current GPU's kernels read this process's ordinary allocations on `owner`.
void reach(int owner);

/// Profiler ranges, which may end on another thread. Nearly free when no profiler listens.
std::uint64_t begin_range(const char* name) noexcept;
void end_range(std::uint64_t range) noexcept;

}  // namespace kvferry::detail::gpu
