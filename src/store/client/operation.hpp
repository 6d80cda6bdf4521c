#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "copy/host_device_copy.hpp"
#include "runtime/handle_state.hpp"
#include "runtime/trace.hpp"
#include "store/client/client.hpp"
#include "store/client/pool_copy_plan.hpp"

namespace kvferry::detail::store {

/// What a put and a restore have in common: a gate, a ticket, a copy, and one ending.
class Operation : public PolledJob {
 public:
  /// A restore has `progress`, and a put has none.
  Operation(ClientContext& context, SpanPtr span, Stream stream,
            std::shared_ptr<Progress> progress);

  static Handle completed_handle();
  [[nodiscard]] Handle handle() const { return Handle(handle_state_); }

  bool advance(bool closing) noexcept final;
  void end(std::optional<Error> error) noexcept;

 protected:
  /// Returns whether it is complete. If it throws, nothing of it is still running.
  virtual bool try_complete() = 0;

  [[nodiscard]] Device device() const { return span_->cache->device; }
  /// Whether the caller's stream has come to the call. Throws if it was cancelled.
  bool caller_stream_reached();
  void accept_grant(const PoolGrant& grant);
  [[nodiscard]] bool is_pinned() const;
  void run_on_cpu();
  /// Pins what it must first.
  void launch_on_gpu();

  ClientContext* context_;
  SpanPtr span_;
  std::optional<HostDeviceCopy> gpu_copy_;

 private:
  static constexpr ErrorCode kNotCancelled = ErrorCode::system;

  [[nodiscard]] bool is_put() const { return progress_ == nullptr; }
  [[nodiscard]] bool cancelled() const { return cancel_cause_->load() != kNotCancelled; }
  void throw_if_cancelled() const;

  std::shared_ptr<Progress> progress_;
  Time start_ = Clock::now();
  Trace trace_;
  StreamEvent caller_event_;
  std::uint64_t ticket_ = 0;
  std::uint64_t dropped_pages_ = 0;
  PoolCopyPlan copy_plan_;
  Stats stats_;
  std::shared_ptr<std::atomic<ErrorCode>> cancel_cause_ =
      std::make_shared<std::atomic<ErrorCode>>(kNotCancelled);
  std::shared_ptr<HandleState> handle_state_;
};

}  // namespace kvferry::detail::store
