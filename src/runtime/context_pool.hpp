// A pool of the streams, events and scratch buffers that GPU work needs.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "kvferry/device.hpp"
#include "runtime/buffer.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail {

/// The stream, event and scratch buffers for one piece of GPU work. Each is slow to create, so
/// contexts are reused. This is not a CUDA context.
class ExecutionContext {
 public:
  explicit ExecutionContext(int device);
  ~ExecutionContext();
  ExecutionContext(const ExecutionContext&) = delete;
  ExecutionContext& operator=(const ExecutionContext&) = delete;
  ExecutionContext(ExecutionContext&&) = delete;
  ExecutionContext& operator=(ExecutionContext&&) = delete;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] gpu::Event event() const { return event_; }

  /// Return at least `bytes` of device or pinned memory. Growing a buffer discards its contents.
  std::byte* scratch(std::size_t bytes);
  std::byte* pinned(std::size_t bytes);

 private:
  friend class ContextPool;

  std::byte* grow_to(Buffer& buffer, Memory memory, std::size_t bytes);

  int device_;
  Stream stream_;
  gpu::Event event_;
  Buffer scratch_;
  Buffer pinned_;
  std::vector<Buffer> outgrown_;
};

/// Lends out execution contexts. A returned context is not lent again until its event has
/// completed, so a borrower can record the event after its last use and return the context without
/// waiting. Thread-safe; must outlive the contexts that it lends.
class ContextPool {
 public:
  struct ReturnToPool {
    ContextPool* pool;
    void operator()(ExecutionContext* context) const noexcept;
  };
  using PooledContext = std::unique_ptr<ExecutionContext, ReturnToPool>;

  /// The pool for calls that belong to no agent. Never destroyed, because CUDA may shut down before
  /// static destructors run.
  static ContextPool& shared();

  /// Prefers a context whose pinned buffer already has `pinned_bytes`. Call within a `DeviceScope`.
  PooledContext acquire(int device, std::size_t pinned_bytes = 0);
  /// Creates contexts until `count` are free, so that the next `count` calls of `acquire` allocate
  /// nothing.
  void reserve(int device, std::size_t count);

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<ExecutionContext>> free_;  ///< Least recently used first.
  std::size_t created_ = 0;
};

}  // namespace kvferry::detail
