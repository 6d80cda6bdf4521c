#include "runtime/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "runtime/gpu.hpp"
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

}  // namespace

Buffer::Buffer(Memory memory, std::size_t bytes)
    : data_(static_cast<std::byte*>(allocate_memory(memory, bytes)),
            {.memory = memory, .bytes = bytes}) {
  count_allocation();
}

void Buffer::Release::operator()(std::byte* data) const noexcept {
  switch (memory.kind) {
    case Memory::Kind::host:
      munmap(data, bytes);
      break;
    case Memory::Kind::pinned:
      gpu::deallocate_pinned(data);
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
