#include "store/client/operation.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "copy/cpu/run_plan.hpp"

namespace kvferry::detail::store {
namespace {

const char* name_of(OperationKind kind) { return kind == OperationKind::put ? "put" : "restore"; }

}  // namespace

/// Decides whether the operation or its canceller completes the handle.
class Operation::Cancellation {
 public:
  explicit Cancellation(OperationKind kind) : kind_(kind) {}

  void request(ErrorCode cause) {
    cause_ = cause;
    const std::shared_ptr<HandleState> state = handle.lock();
    if (state && claim()) state->finish({}, error());
  }

  /// Returns true for the first caller only.
  bool claim() { return !claimed_.exchange(true); }
  [[nodiscard]] bool requested() const { return cause_ != kNotCancelled; }

  [[nodiscard]] Error error() const {
    const ErrorCode cause = cause_;
    const char* why =
        cause == ErrorCode::timeout ? "did not end before the wait expired" : "was cancelled";
    return {cause, concat("the ", name_of(kind_), " ", why)};
  }

  std::weak_ptr<HandleState> handle;

 private:
  /// A cancellation's cause is `cancelled` or `timeout`, so this code is free to mean "none".
  static constexpr ErrorCode kNotCancelled = ErrorCode::system;

  OperationKind kind_;
  std::atomic<ErrorCode> cause_{kNotCancelled};
  std::atomic<bool> claimed_{false};
};

Operation::Operation(OperationKind kind, ClientContext& context, SpanPtr span, Stream stream,
                     std::shared_ptr<LayerProgress> progress)
    : context_(&context),
      span_(std::move(span)),
      kind_(kind),
      progress_(std::move(progress)),
      trace_(name_of(kind)),
      caller_event_(device(), stream, kind == OperationKind::put ? "a put" : "a restore"),
      cancellation_(std::make_shared<Cancellation>(kind)),
      handle_state_(std::make_shared<HandleState>(
          [cancellation = cancellation_](ErrorCode cause) { cancellation->request(cause); },
          device().is_gpu() ? copy_spin_time() : spin_time(), progress_)) {
  cancellation_->handle = handle_state_;
  if (device().is_gpu()) context.pinner->start(device().index);
}

Handle Operation::completed_handle(const SpanData& span) {
  const auto state = std::make_shared<HandleState>([](ErrorCode) {});
  Stats stats;
  stats.reason = reason_if_empty(span);
  state->finish(std::move(stats), std::nullopt);
  return Handle(state);
}

bool Operation::advance(bool closing) noexcept {
  if (closing) cancellation_->request(ErrorCode::cancelled);
  std::optional<Error> error;
  try {
    if (!try_complete()) return false;
  } catch (const std::exception&) {
    error = current_error();
  }
  end(std::move(error));
  return true;
}

void Operation::end(std::optional<Error> error) noexcept {
  try {
    if (ticket_ != 0) return_grant({.copied = !error});
  } catch (const std::exception&) {
    if (!error) error = current_error();
  }
  if (error) stats_.bytes = stats_.packed_bytes = 0;
  if (stats_.bytes > 0) stats_.path = "store";
  note_omissions(stats_);
  stats_.total_seconds = seconds(Clock::now() - start_);
  stats_.move_seconds = stats_.total_seconds - stats_.wait_seconds;
  if (committed_ || cancellation_->claim())
    handle_state_->finish(std::move(stats_), std::move(error));
}

void Operation::return_grant(const CopyOutcome& outcome) {
  finish_grant(std::exchange(ticket_, 0), outcome);
  const std::uint64_t unwritten = copy_plan_.bytes_of(outcome.overflowed);
  stats_.bytes += copy_plan_.plan.payload_bytes() - unwritten;
  stats_.packed_bytes += copy_plan_.packing.bytes() - unwritten;
  copy_plan_ = {};
  spilled_on_cpu_.clear();
  gpu_copy_.reset();
}

std::vector<std::uint32_t> Operation::overflowed_parts() const {
  return copy_plan_.overflowed(gpu_copy_ ? gpu_copy_->spilled() : spilled_on_cpu_);
}

bool Operation::cancelled() const { return cancellation_->requested(); }

void Operation::throw_if_cancelled() const {
  if (cancelled()) throw cancellation_->error();
}

void Operation::commit() {
  committed_ = committed_ || cancellation_->claim();
  if (!committed_) throw cancellation_->error();
}

bool Operation::caller_stream_reached() {
  throw_if_cancelled();
  if (!caller_event_.reached()) return false;
  caller_event_ = {};
  stats_.wait_seconds = seconds(Clock::now() - start_);
  return true;
}

void Operation::accept_grant(const PoolGrant& grant) {
  ticket_ = grant.ticket;
  const StoreService& service = *context_->service;
  copy_plan_ = plan_pool_copy(kind_, *span_, grant.extents, service.pool(), service.page_tokens());
}

bool Operation::is_pinned() const {
  return std::ranges::all_of(copy_plan_.pool_ranges,
                             [&](Range range) { return context_->pinner->is_pinned(range); });
}

void Operation::run_on_cpu() {
  commit();
  ++stats_.launches;
  spilled_on_cpu_.resize(copy_plan_.packing.counters());
  const auto on_layers = [&](std::uint32_t layers) {
    if (progress_) progress_->report(layers);
    return !cancelled();
  };
  const bool completed =
      cpu::run_by_layer(copy_plan_.plan, copy_plan_.packing, spilled_on_cpu_, on_layers);
  if (!completed) throw_if_cancelled();
}

void Operation::launch_on_gpu() {
  for (const Range range : copy_plan_.pool_ranges) {
    throw_if_cancelled();
    context_->pinner->pin(range);
  }
  commit();
  const HostCopyConfig config{
      .gpu = device().index,
      .direction = kind_ == OperationKind::put ? CopyDirection::to_host : CopyDirection::to_gpu,
      .stream = {},
      .policy = context_->policy};
  gpu_copy_.emplace(copy_plan_.plan, copy_plan_.packing, config, caller_event_, progress_.get(),
                    stats_);
}

}  // namespace kvferry::detail::store
