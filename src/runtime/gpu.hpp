// The interface to the GPU vendor, implemented in cuda/, or in cpu/no_gpu.cpp in a build without
// CUDA. Failures throw ErrorCode::system. A call that names no device acts on the device of the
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
  std::string uuid;         ///< The same in every process, whatever the GPU's index there.
  std::string pci_address;  ///< As sysfs names the device.
  int sm_count = 0;
  std::uint32_t shared_bytes_per_block = 0;  ///< The most that a kernel can ask for.
};

const Properties& properties(int device);

/// Within this scope, the thread's CUDA calls (including UCX's) are allowed while another thread
/// captures a graph, and do not invalidate that capture. Does nothing without a GPU.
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

/// The GPU of this thread's CUDA context, if it has one. Creates no context.
std::optional<int> current_device() noexcept;

/// Makes a device current and never restores the previous one. Only for kvferry's own threads.
void select(int device);

/// Makes a device current for this thread, and restores the previous one at the end of the scope. A
/// thread that had no current device keeps the new one.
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
/// Allocates host memory that every GPU can address.
void* allocate_pinned(std::size_t bytes);
void deallocate_pinned(void* memory) noexcept;
void copy_async(void* to, const void* from, std::size_t bytes, Stream stream);

/// Registers host memory so that every GPU can address it. Stalls all threads' launches meanwhile.
void pin(void* memory, std::size_t bytes);
void unpin(void* memory) noexcept;

/// One registration of host memory. A kernel may cross from one registration into the next, but a
/// DMA copy may not.
struct PinnedRange {
  std::uintptr_t start = 0;
  std::uintptr_t stop = 0;
  std::uintptr_t gpu_offset = 0;  ///< The GPU's address minus the host's.
};

/// The registration that contains `address`, if there is one.
std::optional<PinnedRange> find_pinned_range(std::uintptr_t address);
/// The GPU through which the host memory at `address` was pinned, if any. Needs no `DeviceScope`.
std::optional<int> pinned_through(std::uintptr_t address);
/// Enqueues `count` DMA copies, which run in any order. The lists are read only during the call.
/// `stream` must not be a default stream.
void copy_batch(void** to, void** from, std::size_t* sizes, std::size_t count, Stream stream);
/// Enqueue a write to, or a wait for, a word in pinned memory. The wait ends when the word reaches
/// or passes `value`, allowing for wrap-around.
void write_word(Stream stream, std::uint32_t* word, std::uint32_t value);
void wait_for_word(Stream stream, const std::uint32_t* word, std::uint32_t value);

/// Creates a high-priority stream that does not synchronise with the default stream.
Stream create_stream();
void destroy(Stream stream) noexcept;
int device_of(Stream stream);
/// CUDA has three handles for default streams: 0, 1 and 2.
inline bool is_default(Stream stream) {
  return reinterpret_cast<std::uintptr_t>(stream.handle) <= 2;
}
bool idle(Stream stream);
/// The id of the graph capture that `stream` is part of, or 0 if there is none.
std::uint64_t capture_id(Stream stream);
inline bool capturing(Stream stream) { return capture_id(stream) != 0; }
void synchronize(Stream stream);

/// Some of a GPU's SMs, and a stream whose kernels run only on them. Valid while `owner` lives.
struct Partition {
  std::uint32_t sm_count = 0;
  Stream stream;
  std::shared_ptr<void> owner;
};

/// Divides a whole GPU into `count` equal partitions; the last also takes the remainder. With
/// `split_sm_groups`, a boundary may fall inside a group of SMs that could run one cluster.
std::vector<Partition> partition(int device, int count, bool split_sm_groups);

struct Event {
  void* handle = nullptr;
};

Event create_event(bool timed = false);
void destroy(Event event) noexcept;
void record(Event event, Stream stream);
/// Whether the event has completed. Also true for an event that was never recorded.
bool reached(Event event);
void synchronize(Event event);
void wait(Stream stream, Event event);
double seconds_between(Event start, Event stop);

/// The address range of one allocation of device memory.
struct Allocation {
  std::uintptr_t base = 0;
  std::size_t bytes = 0;
};

Allocation allocation_of(std::uintptr_t address);
/// Returns an IPC handle with which another process on this host can map the allocation.
std::string export_allocation(Allocation allocation);
Allocation import_allocation(const std::string& handle);
void close_import(Allocation allocation, int device) noexcept;

/// An allocation made with CUDA's virtual memory management (VMM) has no IPC handle. It consists of
/// segments; each is an `Allocation` of its own, and is shared as a file descriptor.
bool is_vmm_segment(std::uintptr_t address);
UniqueFd export_vmm_segment(Allocation segment);

/// Another process's VMM segments, mapped back to back so that `device` can read them.
class VmmMapping {
 public:
  VmmMapping(std::size_t bytes, int device);
  ~VmmMapping();
  VmmMapping(const VmmMapping&) = delete;
  VmmMapping& operator=(const VmmMapping&) = delete;
  VmmMapping(VmmMapping&&) = delete;
  VmmMapping& operator=(VmmMapping&&) = delete;

  void append(const UniqueFd& segment, std::size_t bytes);
  /// Grants access and returns the whole range. Call after the last `append`.
  [[nodiscard]] Allocation open() const;

 private:
  [[maybe_unused]] int device_;
  Allocation whole_;
  std::vector<Allocation> mapped_;
};

/// Whether kernels on GPU `reader` can read the memory of GPU `owner`.
bool can_access_peer(int reader, int owner);
/// Lets the current GPU's kernels read this process's ordinary allocations on `owner`.
void enable_peer_access(int owner);

/// Profiler ranges; a range may end on another thread. Nearly free when no profiler is attached.
std::uint64_t begin_range(const char* name) noexcept;
void end_range(std::uint64_t range) noexcept;

}  // namespace kvferry::detail::gpu
