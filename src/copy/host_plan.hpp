#pragma once

#include "copy/policy.hpp"
#include "kvferry/device.hpp"
#include "layout/plan.hpp"
#include "runtime/progress.hpp"

namespace kvferry::detail {

struct HostRoute {
  int gpu = 0;
  Direction direction = Direction::to_gpu;
  Stream stream;
  CopyPolicy policy;
};

/// Enqueues a plan between a GPU and host memory that is pinned in place, by the method that the
/// policy picks, and adds that to `stats`. A plan by layer reports to `signal`, if it has a word.
void enqueue_host_plan(const Plan& plan, const HostRoute& config, LayerSignal signal, Stats& stats);

}  // namespace kvferry::detail
