// The seam to the kernels: cuda/launch.cu, or cpu/no_launch.cpp in a build without CUDA.
#pragma once

#include "kvferry/device.hpp"
#include "topk/problem.hpp"
#include "topk/route.hpp"

namespace kvferry::detail::topk {

// Call these within the device's scope.

/// The first call for a device also readies its kernels. It may come during a graph capture.
GpuCaps gpu_caps(int device);

/// The largest cluster, up to `most`, that can be launched on a stream of a partition.
std::uint32_t largest_cluster(Stream stream, std::uint32_t most);

/// Enqueues one kernel, after `gpu_caps`. The route must be one that `can_run`.
void launch(const KernelRoute& route, const Problem& problem, Stream stream);

inline ProblemShape shape_of(const Problem& problem) {
  return {.rows = problem.rows, .width = problem.width, .k = problem.k};
}

}  // namespace kvferry::detail::topk
