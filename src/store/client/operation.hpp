// What a put and a restore have in common. put.cpp and restore.cpp have the two subclasses.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "copy/host_device_copy.hpp"
#include "runtime/handle_state.hpp"
#include "runtime/trace.hpp"
#include "store/client/client.hpp"
#include "store/client/operation_kind.hpp"
#include "store/client/pool_copy_plan.hpp"

namespace kvferry::detail::store {

/// One put or restore. It gets a grant from the service, copies once the caller's stream has
/// reached the call, returns the grant, and completes its handle.
class Operation : public PolledJob {
 public:
  /// The handle for a call that has nothing to copy.
  static Handle completed_handle(const SpanData& span);
  [[nodiscard]] Handle handle() const { return Handle(handle_state_); }

  bool advance(bool closing) noexcept final;
  [[nodiscard]] bool has_waiter() const final { return handle_state_->has_waiter(); }
  /// Returns the grant and completes the handle. Call once, when no copy is running.
  void end(std::optional<Error> error) noexcept;

 protected:
  /// `progress` tells the handle which layers are done. It is null if the handle needs none.
  Operation(OperationKind kind, ClientContext& context, SpanPtr span, Stream stream,
            std::shared_ptr<LayerProgress> progress);

  /// Does what can be done without waiting, and returns whether the copy is complete. If this
  /// throws, no copy may still be running.
  virtual bool try_complete() = 0;
  /// Returns the grant to the service.
  virtual void finish_grant(std::uint64_t ticket, const CopyOutcome& outcome) = 0;
  /// Adds to `stats.reason` whatever the operation left out.
  virtual void note_omissions(Stats&) const {}

  [[nodiscard]] Device device() const { return span_->cache->device; }
  /// Whether the work that was on the caller's stream at the call has finished. Throws if the
  /// operation was cancelled.
  bool caller_stream_reached();
  /// Call before anything touches the cache. Until then, a cancellation completes the handle at
  /// once, even while the operation's thread is busy. Throws if that has happened.
  void commit();
  /// Plans the copy. From here on, `end` returns the grant, even if planning throws.
  void accept_grant(const PoolGrant& grant);
  /// Whether all pool memory that the copy touches is pinned.
  [[nodiscard]] bool is_pinned() const;
  /// Runs the whole copy, and returns when it has finished.
  void run_on_cpu();
  /// Pins the memory that is not pinned yet, and enqueues the copy behind the caller's stream.
  void launch_on_gpu();
  /// After a complete copy: the first slots of the packed parts that the cells did not fit in.
  [[nodiscard]] std::vector<std::uint32_t> overflowed_parts() const;
  /// Returns the grant of a copy that has ended, after which the operation may accept another.
  void return_grant(const CopyOutcome& outcome);
  [[nodiscard]] const PoolCopyPlan& copy_plan() const { return copy_plan_; }

  ClientContext* context_;
  SpanPtr span_;
  std::optional<HostDeviceCopy> gpu_copy_;  ///< Set by `launch_on_gpu`.

 private:
  class Cancellation;

  [[nodiscard]] bool cancelled() const;
  void throw_if_cancelled() const;

  OperationKind kind_;
  std::shared_ptr<LayerProgress> progress_;
  Time start_ = Clock::now();
  Trace trace_;
  StreamEvent caller_event_;
  bool committed_ = false;
  std::uint64_t ticket_ = 0;  ///< 0 until there is a grant.
  PoolCopyPlan copy_plan_;
  std::vector<std::uint32_t> spilled_on_cpu_;
  Stats stats_;
  /// Shared with the handle, which may outlive the operation.
  std::shared_ptr<Cancellation> cancellation_;
  std::shared_ptr<HandleState> handle_state_;
};

}  // namespace kvferry::detail::store
