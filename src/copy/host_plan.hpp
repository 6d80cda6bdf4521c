// Runs a plan between pinned host memory and a GPU, by kernel or by DMA.
#pragma once

#include <cstdint>
#include <span>

#include "copy/page_packing.hpp"
#include "copy/policy.hpp"
#include "copy/upload.hpp"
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

/// The counters of a `PagePacking`, in pinned memory. They are valid once the copy has ended.
struct SpillCounts {
  std::span<const std::uint32_t> counts;
  Upload owner;
};

/// Like `enqueue_host_plan`, for a plan with packed pages. Only the kernel can run it.
SpillCounts enqueue_packed_plan(const Plan& plan, const packing::PagePacking& pages,
                                const HostCopyConfig& config, LayerSignal signal, Stats& stats);

}  // namespace kvferry::detail
