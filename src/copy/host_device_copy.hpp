#pragma once

#include "copy/host_plan.hpp"
#include "runtime/clock.hpp"
#include "runtime/context_pool.hpp"
#include "runtime/stream_event.hpp"

namespace kvferry::detail {

/// A plan under way between pinned memory and a GPU, in the background.
///
/// All that go one way share a stream. So the first has the link's full speed, they never take more
/// SMs than one does, and one pinned word can tell how far all have come.
class HostDeviceCopy {
 public:
  /// Enqueues it behind `start_after`, and lets `progress`, if there is one,
  /// follow its layers. The route's stream is ignored. If it throws, nothing of it still runs.
  HostDeviceCopy(const Plan& plan, HostRoute config, const StreamEvent& start_after,
                 Progress* progress, Stats& stats);

  /// Whether all its writes are visible. Throws if the GPU has failed.
  bool has_landed();

 private:
  int gpu_;
  Stream stream_;
  Progress end_{{0}};
  Time last_error_check_;
};

}  // namespace kvferry::detail
