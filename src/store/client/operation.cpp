#include "store/client/operation.hpp"

#include <algorithm>
#include <utility>

#include "copy/cpu/run_plan.hpp"

namespace kvferry::detail::store {
namespace {

const char* name_of(OperationKind kind) { return kind == OperationKind::put ? "put" : "restore"; }

}  // namespace

Operation::Operation(OperationKind kind, ClientContext& context, SpanPtr span, Stream stream,
                     std::shared_ptr<LayerProgress> progress)
    : context_(&context),
      span_(std::move(span)),
      kind_(kind),
      progress_(std::move(progress)),
      trace_(name_of(kind)),
      caller_event_(device(), stream, kind == OperationKind::put ? "a put" : "a restore"),
      handle_state_(std::make_shared<HandleState>(
          [cause = cancel_cause_](ErrorCode code) { cause->store(code); },
          device().is_gpu() ? copy_spin_time() : spin_time(), progress_)) {
  if (device().is_gpu()) context.pinner->start(device().index);
}

Handle Operation::completed_handle() {
  const auto state = std::make_shared<HandleState>([](ErrorCode) {});
  state->finish({}, std::nullopt);
  return Handle(state);
}

bool Operation::advance(bool closing) noexcept {
  if (closing) cancel_cause_->store(ErrorCode::cancelled);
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
    if (ticket_ != 0) finish_grant(ticket_, !error);
  } catch (const std::exception&) {
    if (!error) error = current_error();
  }
  if (!error) stats_.bytes = copy_plan_.plan.payload_bytes();
  if (stats_.bytes > 0) stats_.path = "store";
  note_omissions(stats_);
  stats_.total_seconds = seconds(Clock::now() - start_);
  stats_.move_seconds = stats_.total_seconds - stats_.wait_seconds;
  handle_state_->finish(std::move(stats_), std::move(error));
}

void Operation::throw_if_cancelled() const {
  if (!cancelled()) return;
  const ErrorCode cause = cancel_cause_->load();
  fail(cause, "the ", name_of(kind_), " ",
       cause == ErrorCode::timeout ? "did not end before the wait expired" : "was cancelled");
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
  ++stats_.launches;
  const bool completed = cpu::run_by_layer(copy_plan_.plan, [&](std::uint32_t layers) {
    if (progress_) progress_->report(layers);
    return !cancelled();
  });
  if (!completed) throw_if_cancelled();
}

void Operation::launch_on_gpu() {
  for (const Range range : copy_plan_.pool_ranges) {
    throw_if_cancelled();
    context_->pinner->pin(range);
  }
  const HostCopyConfig config{
      .gpu = device().index,
      .direction = kind_ == OperationKind::put ? CopyDirection::to_host : CopyDirection::to_gpu,
      .stream = {},
      .policy = context_->policy};
  gpu_copy_.emplace(copy_plan_.plan, config, caller_event_, progress_.get(), stats_);
}

}  // namespace kvferry::detail::store
