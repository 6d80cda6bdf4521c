#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "copy/host_device_copy.hpp"
#include "runtime/handle_state.hpp"
#include "runtime/trace.hpp"
#include "store/client/client.hpp"
#include "store/client/page_plan.hpp"

namespace kvferry::detail::store {

/// What a put and a restore have in common: a gate, a ticket, a copy, and one ending.
class Move : public Job {
 public:
  /// A restore has `progress`, and a put has none.
  Move(Mover& mover, SpanPtr span, Stream stream, std::shared_ptr<Progress> progress);

  static Handle nothing_to_do();
  [[nodiscard]] Handle handle() const { return Handle(state_); }

  bool advance(bool closing) noexcept final;
  void end(std::optional<Error> error) noexcept;

 protected:
  /// Returns whether it is complete. If it throws, nothing of it is still running.
  virtual bool proceed() = 0;

  [[nodiscard]] Device device() const { return span_->cache->device; }
  /// Whether the caller's stream has come to the call. Throws if it was cancelled.
  bool pass_gate();
  void accept(const Grant& grant);
  [[nodiscard]] bool is_pinned() const;
  void run_on_cpu();
  /// Pins what it must first.
  void launch();

  Mover* mover_;
  SpanPtr span_;
  std::optional<HostDeviceCopy> launched_;

 private:
  static constexpr ErrorCode kGoOn = ErrorCode::system;

  [[nodiscard]] bool is_put() const { return progress_ == nullptr; }
  [[nodiscard]] bool cancelled() const { return cause_->load() != kGoOn; }
  void throw_if_cancelled() const;

  std::shared_ptr<Progress> progress_;
  Time start_ = Clock::now();
  Trace trace_;
  StreamEvent gate_;
  std::uint64_t ticket_ = 0;
  std::uint64_t dropped_pages_ = 0;
  PagePlan pages_;
  Stats stats_;
  std::shared_ptr<std::atomic<ErrorCode>> cause_ = std::make_shared<std::atomic<ErrorCode>>(kGoOn);
  std::shared_ptr<HandleState> state_;
};

}  // namespace kvferry::detail::store
