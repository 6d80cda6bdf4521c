// A put, on the client's side. All steps run on the put thread:
//
//   1. It waits for the caller's stream, and for its turn among the client's puts.
//   2. `StoreService::begin_put` reserves the cells to write (index/write_reservation.hpp).
//   3. `plan_pool_copy` turns that grant into a copy, which runs on the CPU or a GPU.
//   4. `StoreService::finish` makes the cells visible to lookups.
//   5. If some cells did not fit their packed parts, steps 2 to 4 put those again, unpacked.
#include <algorithm>
#include <utility>
#include <vector>

#include "store/client/operation.hpp"
#include "store/schema/checks.hpp"

namespace kvferry::detail::store {
namespace {

bool has_state(const SpanData& span) {
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    if (span.spec(plane).state && !span.planes[plane].layers.empty()) return true;
  }
  return false;
}

/// Reserves its cells only once it can write them, so that it does not block other ranks' puts.
class Put final : public Operation {
 public:
  Put(ClientContext& context, SpanPtr span, Stream stream, SpanSelection selection, PageKeys keys)
      : Operation(OperationKind::put, context, std::move(span), stream, nullptr),
        selection_(std::move(selection)),
        keys_(std::move(keys)) {}

  ~Put() override {
    if (context_->next_put == this) context_->next_put = nullptr;
    if (begun_) std::erase(context_->active_puts, entry_);
  }
  Put(const Put&) = delete;
  Put& operator=(const Put&) = delete;
  Put(Put&&) = delete;
  Put& operator=(Put&&) = delete;

 private:
  // Puts end in order, because a put skips the cells that an earlier put is still writing.
  bool try_complete() override {
    if (!begun_ && (!caller_stream_reached() || !take_turn())) return false;
    if (!begun_) begin();
    if (context_->active_puts.front() != entry_) return false;
    if (gpu_copy_ && !gpu_copy_->poll_complete()) return false;
    const bool copies_again = retry_unpacked();
    return !(copies_again && gpu_copy_);  // A copy on the CPU has ended already.
  }

  /// Copies the cells that did not fit their packed parts again. Returns whether there were any.
  bool retry_unpacked() {
    const std::size_t packed_parts = copy_plan().packed_parts.size();
    if (packed_parts == 0) return false;
    std::vector<std::uint32_t> overflowed = overflowed_parts();
    context_->packing_backoff.record(2 * overflowed.size() <= packed_parts);
    if (overflowed.empty()) return false;
    return_grant({.copied = true, .overflowed = std::move(overflowed)});
    selection_.pack = false;
    reserve_and_copy();
    return true;
  }

  [[nodiscard]] bool should_pack() const {
    const auto can_be_packed = [&](const PlaneSpec& plane) {
      return packed_layout(plane, context_->service->page_tokens()).has_value();
    };
    // On the CPU, packing is slower than copying. DMA cannot pack.
    const bool by_default = device().is_gpu() && context_->policy.method != CopyMethod::dma;
    return context_->pack.value_or(by_default) &&
           std::ranges::any_of(selection_.spec.planes, can_be_packed) &&
           context_->packing_backoff.should_try();
  }

  // Waits for the store, so that a lookup after the handle is done finds the cells.
  void finish_grant(std::uint64_t ticket, const CopyOutcome& outcome) override {
    context_->service->finish(ticket, outcome);
  }

  void note_omissions(Stats& stats) const override {
    if (dropped_pages_ > 0) {
      note_reason(stats, concat("there was no room for the last ", dropped_pages_, " pages"));
    }
    if (span_->tokens.stop % context_->service->page_tokens() != 0 && has_state(*span_)) {
      note_reason(stats, "state was left out, since the tokens stop within a page");
    }
  }

  /// Whether this put may begin. It may overlap one earlier put, unless the two together exceed
  /// half the pool: the pages that the earlier put holds could then leave no room.
  bool take_turn() {
    if (context_->next_put == nullptr) context_->next_put = this;
    if (context_->next_put != this) return false;
    const auto& active_puts = context_->active_puts;
    return active_puts.empty() ||
           (active_puts.size() == 1 &&
            active_puts.front().bytes + span_->bytes <= context_->service->pool().bytes() / 2);
  }

  void begin() {
    context_->active_puts.push_back(entry_);
    context_->next_put = nullptr;
    begun_ = true;
    selection_.pack = should_pack();
    reserve_and_copy();
  }

  void reserve_and_copy() {
    const PoolGrant grant = context_->service->begin_put(selection_, keys_);
    dropped_pages_ = std::max(dropped_pages_, grant.dropped_pages);
    accept_grant(grant);
    if (grant.extents.empty()) return;
    if (device().is_gpu()) {
      launch_on_gpu();
    } else {
      run_on_cpu();
    }
  }

  SpanSelection selection_;
  PageKeys keys_;
  ActivePut entry_{.job = this, .bytes = span_->bytes};
  bool begun_ = false;
  std::uint64_t dropped_pages_ = 0;
};

}  // namespace

Handle start_put(ClientContext& context, JobThread& thread, const SpanPtr& span,
                 const PageKeys& keys, Stream stream) {
  const StoreService& service = *context.service;
  SpanSelection selection = selection_of(*span);
  if (selection.spec.planes.empty()) return Operation::completed_handle(*span);
  require_valid_put(selection, keys, service.page_tokens(), service.pool().bytes());
  auto put = std::make_unique<Put>(context, span, stream, std::move(selection), keys);
  Handle handle = put->handle();
  thread.post(std::move(put));
  return handle;
}

}  // namespace kvferry::detail::store
