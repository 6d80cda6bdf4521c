#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "kvferry/device.hpp"
#include "runtime/buffer.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail {

/// What one piece of GPU work needs, kept between uses because each part is slow to make.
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

  /// At least `bytes` of device or pinned memory. Asking for more than before drops the contents.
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

/// Lends contexts. One that comes back is lent again only after its event, so a borrower records
/// the event behind its last use and need not wait. Thread-safe; must outlive its leases.
class ContextPool {
 public:
  struct ReturnToPool {
    ContextPool* pool;
    void operator()(ExecutionContext* context) const noexcept;
  };
  using Lease = std::unique_ptr<ExecutionContext, ReturnToPool>;

  /// For calls that belong to no agent. Never destroyed, since CUDA may be gone by then.
  static ContextPool& shared();

  /// Prefers a context that already has `pinned_bytes`. Call within the device's scope.
  Lease acquire(int device, std::size_t pinned_bytes = 0);
  /// Makes contexts until `count` are free, so that as many leases will allocate nothing.
  void reserve(int device, std::size_t count);

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<ExecutionContext>> free_;  ///< The longest unused first.
  std::size_t created_ = 0;
};

}  // namespace kvferry::detail
