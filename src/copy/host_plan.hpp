// Runs a plan between pinned host memory and a GPU, by kernel or by DMA.
#pragma once

#include "copy/policy.hpp"
#include "kvferry/device.hpp"
#include "layout/plan.hpp"
#include "runtime/progress.hpp"

namespace kvferry::detail {

struct HostCopyConfig {
  int gpu = 0;
  CopyDirection direction = CopyDirection::to_gpu;
  Stream stream;
  CopyPolicy policy;
};

/// Enqueues a plan between a GPU and host memory that is pinned at the same addresses for both. The
/// policy picks the method, which is recorded in `stats`. A `by_layer` plan reports its layers to
/// `signal`, unless the signal's word is null.
void enqueue_host_plan(const Plan& plan, const HostCopyConfig& config, LayerSignal signal,
                       Stats& stats);

}  // namespace kvferry::detail
