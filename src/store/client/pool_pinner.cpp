#include "store/client/pool_pinner.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>

#include "runtime/gpu.hpp"

namespace kvferry::detail::store {
namespace {

// Pinning stalls every launch in the process. This size keeps each stall to a few milliseconds.
constexpr std::int64_t kSliceBytes = 32 << 20;
// MADV_POPULATE_WRITE, which older headers lack.
constexpr int kPopulateWrite = 23;

std::size_t slices_before(std::int64_t byte) {
  return static_cast<std::size_t>((byte + kSliceBytes - 1) / kSliceBytes);
}

std::size_t slice_of(std::int64_t byte) { return static_cast<std::size_t>(byte / kSliceBytes); }

std::uint64_t machine_bytes() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

}  // namespace

PoolPinner::PoolPinner(const HostPool& pool)
    : pool_(&pool), pinned_(slices_before(static_cast<std::int64_t>(pool.bytes()))) {}

PoolPinner::~PoolPinner() {
  thread_ = {};
  if (pinned_bytes_ == 0) return;
  try {
    const gpu::RelaxedCaptureScope relaxed;
    const gpu::DeviceScope scope(gpu_);
    for (std::size_t slice = 0; slice < pinned_.size(); ++slice) {
      if (pinned_[slice]) gpu::unpin(pool_->at(0) + slice * kSliceBytes);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down and unpinned all.
  }
}

void PoolPinner::start(int gpu) {
  std::call_once(started_, [&] {
    gpu_ = gpu;
    cores_near_gpu_ = cores_near(gpu::properties(gpu).pci_address);
    // Pinning more than the machine has would only get the process killed.
    if (pool_->bytes() >= machine_bytes()) return;
    thread_ = std::jthread([this](const std::stop_token& stop) { pin_all(stop); });
  });
}

void PoolPinner::pin_all(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "kvferry-pin");
  try {
    for (std::size_t slice = 0; slice < pinned_.size() && !stop.stop_requested(); ++slice) {
      pin_slice(slice);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a copy will retry, and report it.
  }
}

void PoolPinner::pin_slice(std::size_t slice) {
  if (pinned_[slice]) return;
  std::byte* data = pool_->at(0) + slice * kSliceBytes;
  const auto bytes = std::min<std::uint64_t>(kSliceBytes, pool_->bytes() - slice * kSliceBytes);
  // The slice lands on the NUMA node of the thread that faults it in.
  const AffinityScope near_gpu(cores_near_gpu_);
  // Faulting the memory in is most of the work. Doing that before the pin stalls no launch.
  madvise(data, bytes, kPopulateWrite);
  const std::scoped_lock lock(mutex_);
  if (pinned_[slice]) return;
  const gpu::RelaxedCaptureScope relaxed;
  const gpu::DeviceScope scope(gpu_);
  gpu::pin(data, bytes);
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  if (const auto pinned = gpu::find_pinned_range(address); !pinned || pinned->gpu_offset != 0) {
    gpu::unpin(data);
    fail(ErrorCode::system, "this GPU cannot reach pinned memory at the host's addresses");
  }
  pinned_bytes_ += bytes;
  pinned_[slice] = true;
}

bool PoolPinner::is_pinned(Range bytes) const {
  for (std::size_t slice = slice_of(bytes.start); slice < slices_before(bytes.stop); ++slice) {
    if (!pinned_[slice]) return false;
  }
  return true;
}

void PoolPinner::pin(Range bytes) {
  for (std::size_t slice = slice_of(bytes.start); slice < slices_before(bytes.stop); ++slice) {
    pin_slice(slice);
  }
}

}  // namespace kvferry::detail::store
