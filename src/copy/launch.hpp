// The seam to the plan kernel: cuda/launch.cu, or cpu/no_launch.cpp in a build without CUDA.
#pragma once

#include <cstddef>

#include "kvferry/device.hpp"
#include "layout/plan.hpp"

namespace kvferry::detail::gpu {

/// An image up to this size travels in the launch itself: no upload, and a graph can capture it.
constexpr std::size_t kMaxInlineImageBytes = 31U << 10U;

inline bool needs_upload(const Plan& plan) { return plan.image().size() > kMaxInlineImageBytes; }

/// Enqueues one kernel that runs `chunk` of the plan. Call within the device's scope. `uploaded`
/// is the plan's image in device memory, if it needs that; it and `packed` must outlive the kernel.
void launch_plan(const Plan& plan, Chunk chunk, std::byte* packed, const std::byte* uploaded,
                 int device, Stream stream);

}  // namespace kvferry::detail::gpu
