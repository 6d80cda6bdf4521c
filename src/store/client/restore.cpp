// A restore, on the client's side:
//
//   1. `StoreService::begin_restore` chooses the parts to read (index/restore_plan.hpp).
//   2. `plan_pool_copy` turns that grant into a copy. Both steps run on the caller's thread.
//   3. The copy runs layer by layer, on the CPU or a GPU.
//   4. The restore thread sees the copy end, and returns the grant.
#include <algorithm>
#include <iterator>
#include <utility>

#include "store/client/operation.hpp"

namespace kvferry::detail::store {
namespace {

/// The layers in which the span has any cell on this rank, ascending.
std::vector<int> layers_of(const SpanData& span) {
  std::vector<int> layers;
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    if (span.row_shard(plane).local(span.rows(plane)).size() == 0) continue;
    const std::vector<int> before = std::exchange(layers, {});
    std::ranges::set_union(before, span.planes[plane].layers, std::back_inserter(layers));
  }
  return layers;
}

class Restore final : public Operation {
 public:
  Restore(ClientContext& context, const SpanPtr& span, Stream stream)
      : Operation(OperationKind::restore, context, span, stream,
                  std::make_shared<LayerProgress>(layers_of(*span))) {}

  /// Runs on the caller's thread. If the memory is pinned, a GPU copy is enqueued at once, so that
  /// `wait_layer` can make a stream wait without blocking the caller.
  void begin(const PoolGrant& grant) {
    accept_grant(grant);
    if (device().is_gpu() && is_pinned()) launch_on_gpu();
  }

 private:
  bool try_complete() override {
    if (device().is_gpu()) {
      if (!gpu_copy_) launch_on_gpu();
      return gpu_copy_->poll_complete();
    }
    if (!caller_stream_reached()) return false;
    run_on_cpu();
    return true;
  }

  // No other call depends on a restore's end, so the handle need not wait for the store.
  void finish_grant(std::uint64_t ticket, const CopyOutcome& outcome) override {
    context_->service->finish_async(ticket, outcome);
  }
};

}  // namespace

Handle start_restore(ClientContext& context, JobThread& thread, const SpanPtr& span, const Hit& hit,
                     Stream stream) {
  require_writable(*span);
  if (span->tokens.stop == 0 || span->bytes == 0) return Operation::completed_handle(*span);
  auto restore = std::make_unique<Restore>(context, span, stream);
  Handle handle = restore->handle();
  const PoolGrant grant = context.service->begin_restore(selection_of(*span), hit);
  try {
    restore->begin(grant);
  } catch (const std::exception&) {
    restore->end(current_error());
    return handle;
  }
  thread.post(std::move(restore));
  return handle;
}

}  // namespace kvferry::detail::store
