// The interface to the top-k kernels, implemented in cuda/launch.cu, or in cpu/no_launch.cpp in a
// build without CUDA.
#pragma once

#include "kvferry/device.hpp"
#include "topk/problem.hpp"
#include "topk/route.hpp"

namespace kvferry::detail::topk {

// Call these functions within a `DeviceScope`.

/// The first call for a device also loads its kernels, and is safe during a graph capture.
GpuCaps gpu_caps(int device);

/// The largest clusters, up to `most` blocks, that can be launched on a partition's stream.
ClusterLimits cluster_limits(Stream stream, std::uint32_t most);

/// Enqueues one kernel. Call `gpu_caps` first. The route must satisfy `can_run`.
void launch(const KernelRoute& route, const Problem& problem, Stream stream);

inline ProblemShape shape_of(const Problem& problem) {
  return {.rows = problem.rows, .width = problem.width, .k = problem.k};
}

}  // namespace kvferry::detail::topk
