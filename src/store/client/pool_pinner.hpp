// Pins the pool, so that this process's GPUs can copy to and from it.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "kvferry/spec.hpp"
#include "runtime/os/cpu_affinity.hpp"
#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

/// Pins the pool slice by slice in the background, on the GPU's NUMA node. A copy that needs a
/// slice sooner pins it on demand. Thread-safe.
class PoolPinner {
 public:
  explicit PoolPinner(const HostPool& pool);
  /// Unpins the pool. No copy may be running.
  ~PoolPinner();
  PoolPinner(const PoolPinner&) = delete;
  PoolPinner& operator=(const PoolPinner&) = delete;
  PoolPinner(PoolPinner&&) = delete;
  PoolPinner& operator=(PoolPinner&&) = delete;

  /// Starts pinning in the background, through `gpu`. Only the first call has any effect.
  void start(int gpu);
  /// `bytes` are offsets into the pool.
  [[nodiscard]] bool is_pinned(Range bytes) const;
  /// Returns when `bytes` are pinned. Call `start` first.
  void pin(Range bytes);

  [[nodiscard]] std::uint64_t pinned_bytes() const { return pinned_bytes_; }

 private:
  void pin_all(const std::stop_token& stop);
  void pin_slice(std::size_t slice);

  const HostPool* pool_;
  std::vector<std::atomic<bool>> pinned_;
  std::atomic<std::uint64_t> pinned_bytes_{0};
  std::mutex mutex_;
  std::once_flag started_;
  int gpu_ = 0;
  cpu_set_t cores_near_gpu_{};
  std::jthread thread_;
};

}  // namespace kvferry::detail::store
