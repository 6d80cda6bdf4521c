#include "runtime/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "runtime/gpu.hpp"
#include "runtime/os/shared_file.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

std::atomic<std::uint64_t>& allocations() {
  static std::atomic<std::uint64_t> count{0};
  return count;
}

void* map_host(std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    fail(ErrorCode::system, "could not allocate ", bytes,
         " B of host memory: ", std::generic_category().message(errno));
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void* allocate_memory(Memory memory, std::size_t bytes) {
  if (memory.kind == Memory::Kind::host) return map_host(bytes);
  const gpu::DeviceScope scope(memory.gpu);
  if (memory.kind == Memory::Kind::pinned) return gpu::allocate_pinned(bytes);
  // Round up to whole large pages, as PyTorch does. Through an IPC mapping, another process reads
  // an allocation of any other size up to 2.3 times as slowly.
  constexpr std::size_t kPage = 2U << 20U;
  return gpu::allocate(bytes < kPage ? bytes
                                     : std::max(bytes, (bytes + kPage - 1) / kPage * kPage));
}

// On a thread that has no GPU yet, CUDA would otherwise create a context on GPU 0.
void unpin_through(int gpu, void* data) noexcept {
  try {
    const gpu::DeviceScope scope(gpu);
    gpu::unpin(data);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The GPU is gone, and the pin with it.
  }
}

}  // namespace

Buffer::Buffer(Memory memory, std::size_t bytes)
    : data_(static_cast<std::byte*>(allocate_memory(memory, bytes)),
            {.memory = memory, .bytes = bytes, .mapped = false}) {
  count_allocation();
}

Buffer Buffer::shareable(Memory memory, std::size_t bytes) {
  if (memory.kind == Memory::Kind::device) return {memory, bytes};
  UniqueFd file = create_shared_file("kvferry-arena", bytes);
  Buffer buffer = map(file, memory, bytes);
  buffer.file_ = std::move(file);
  return buffer;
}

Buffer Buffer::map(const UniqueFd& file, Memory memory, std::size_t bytes) {
  Buffer buffer;
  buffer.data_ = {map_shared_file(file, bytes), {.memory = {}, .bytes = bytes, .mapped = true}};
  count_allocation();
  if (memory.kind == Memory::Kind::pinned) {
    const gpu::DeviceScope scope(memory.gpu);
    gpu::pin(buffer.data(), bytes);
    buffer.data_.get_deleter().memory = memory;
    const auto address = reinterpret_cast<std::uintptr_t>(buffer.data());
    buffer.gpu_offset_ = gpu::find_pinned_range(address).value().gpu_offset;
  }
  return buffer;
}

std::byte* Buffer::data_for(Device device) const {
  return reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(data()) +
                                      (device.is_gpu() ? gpu_offset_ : 0));
}

void Buffer::Release::operator()(std::byte* data) const noexcept {
  switch (memory.kind) {
    case Memory::Kind::host:
      munmap(data, bytes);
      break;
    case Memory::Kind::pinned:
      if (mapped) {
        unpin_through(memory.gpu, data);
        munmap(data, bytes);
      } else {
        gpu::deallocate_pinned(data);
      }
      break;
    case Memory::Kind::device:
      gpu::deallocate(data);
      break;
  }
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, Device device) {
  if (!device.is_gpu()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const gpu::DeviceScope scope(device.index);
  gpu::copy_async(to, from, bytes, {});
  gpu::synchronize(Stream{});
}

std::uint64_t allocation_count() { return allocations().load(std::memory_order_relaxed); }
void count_allocation() { allocations().fetch_add(1, std::memory_order_relaxed); }

}  // namespace kvferry::detail
