#pragma once

#include "copy/host_plan.hpp"
#include "runtime/clock.hpp"
#include "runtime/context_pool.hpp"
#include "runtime/stream_event.hpp"

namespace kvferry::detail {

/// A plan that runs in the background between pinned memory and a GPU.
///
/// All copies in one direction share a stream. So the oldest copy gets the full bandwidth, the
/// copies together never use more SMs than one does, and one pinned word tracks them all.
class HostDeviceCopy {
 public:
  /// Enqueues the plan after `start_after`. If `progress` is not null, it follows the plan's
  /// layers. `config.stream` is ignored. If the constructor throws, no part of the copy is still
  /// running.
  HostDeviceCopy(const Plan& plan, const packing::PagePacking& pages, HostCopyConfig config,
                 const StreamEvent& start_after, LayerProgress* progress, Stats& stats);

  /// Whether all of the copy's writes are visible. Throws if the GPU has failed.
  bool poll_complete();
  /// The counters of `pages`, once the copy is complete.
  [[nodiscard]] std::span<const std::uint32_t> spilled() const { return spilled_.counts; }

 private:
  int gpu_;
  Stream stream_;
  SpillCounts spilled_;
  LayerProgress end_{{0}};
  Time last_error_check_;
};

}  // namespace kvferry::detail
