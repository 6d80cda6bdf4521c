#include "store/client/operation.hpp"

#include <algorithm>
#include <utility>

#include "copy/cpu/run_plan.hpp"

namespace kvferry::detail::store {
namespace {

bool has_state(const SpanData& span) {
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    if (span.spec(plane).state && !span.planes[plane].layers.empty()) return true;
  }
  return false;
}

}  // namespace

Move::Move(Mover& mover, SpanPtr span, Stream stream, std::shared_ptr<Progress> progress)
    : mover_(&mover),
      span_(std::move(span)),
      progress_(std::move(progress)),
      trace_(is_put() ? "put" : "restore"),
      gate_(device(), stream, is_put() ? "a put" : "a restore"),
      state_(std::make_shared<HandleState>([cause = cause_](ErrorCode code) { cause->store(code); },
                                           device().is_gpu() ? copy_spin_time() : spin_time(),
                                           progress_)) {
  if (device().is_gpu()) mover.pinner->start(device().index);
}

Handle Move::nothing_to_do() {
  const auto state = std::make_shared<HandleState>([](ErrorCode) {});
  state->finish({}, std::nullopt);
  return Handle(state);
}

bool Move::advance(bool closing) noexcept {
  if (closing) cause_->store(ErrorCode::cancelled);
  std::optional<Error> error;
  try {
    if (!proceed()) return false;
  } catch (const std::exception&) {
    error = current_error();
  }
  end(std::move(error));
  return true;
}

void Move::end(std::optional<Error> error) noexcept {
  try {
    if (ticket_ != 0 && is_put()) mover_->directory->finish(ticket_, !error);
    if (ticket_ != 0 && !is_put()) mover_->directory->finish_soon(ticket_, !error);
  } catch (const std::exception&) {
    if (!error) error = current_error();
  }
  if (!error) stats_.bytes = pages_.plan.payload_bytes();
  if (stats_.bytes > 0) stats_.path = "store";
  if (dropped_pages_ > 0) {
    note_reason(stats_, concat("there was no room for the last ", dropped_pages_, " pages"));
  }
  if (is_put() && span_->tokens.stop % mover_->directory->page_tokens() != 0 && has_state(*span_)) {
    note_reason(stats_, "state was left out, since the tokens stop within a page");
  }
  stats_.total_seconds = seconds(Clock::now() - start_);
  stats_.move_seconds = stats_.total_seconds - stats_.wait_seconds;
  state_->finish(std::move(stats_), std::move(error));
}

void Move::throw_if_cancelled() const {
  if (!cancelled()) return;
  const ErrorCode cause = cause_->load();
  fail(cause, is_put() ? "the put " : "the restore ",
       cause == ErrorCode::timeout ? "did not end before the wait expired" : "was cancelled");
}

bool Move::pass_gate() {
  throw_if_cancelled();
  if (!gate_.reached()) return false;
  gate_ = {};
  stats_.wait_seconds = seconds(Clock::now() - start_);
  return true;
}

void Move::accept(const Grant& grant) {
  ticket_ = grant.ticket;
  dropped_pages_ = grant.dropped_pages;
  const Directory& directory = *mover_->directory;
  pages_ = plan_pages(*span_, grant.extents, is_put(), directory.pool(), directory.page_tokens());
}

bool Move::is_pinned() const {
  return std::ranges::all_of(pages_.parts,
                             [&](Range part) { return mover_->pinner->is_pinned(part); });
}

void Move::run_on_cpu() {
  ++stats_.launches;
  const bool whole = cpu::run_by_layer(pages_.plan, [&](std::uint32_t layers) {
    if (progress_) progress_->report(layers);
    return !cancelled();
  });
  if (!whole) throw_if_cancelled();
}

void Move::launch() {
  for (const Range part : pages_.parts) {
    throw_if_cancelled();
    mover_->pinner->pin(part);
  }
  const HostRoute route{.gpu = device().index,
                        .direction = is_put() ? Direction::to_host : Direction::to_gpu,
                        .stream = {},
                        .policy = mover_->policy};
  launched_.emplace(pages_.plan, route, gate_, progress_.get(), stats_);
}

}  // namespace kvferry::detail::store
