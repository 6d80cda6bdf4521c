#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "kvferry/spec.hpp"
#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

/// Pins a pool for this process's GPUs, slice by slice: in the background, and ahead of that
/// wherever a copy needs it. Thread-safe.
class PoolPinner {
 public:
  explicit PoolPinner(const HostPool& pool);
  /// Nothing may be copying.
  ~PoolPinner();
  PoolPinner(const PoolPinner&) = delete;
  PoolPinner& operator=(const PoolPinner&) = delete;
  PoolPinner(PoolPinner&&) = delete;
  PoolPinner& operator=(PoolPinner&&) = delete;

  /// Begins in the background, through `gpu`, unless it has begun.
  void start(int gpu);
  /// For bytes of the pool. `pin` needs `start`.
  [[nodiscard]] bool is_pinned(Range bytes) const;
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
  std::jthread thread_;
};

}  // namespace kvferry::detail::store
