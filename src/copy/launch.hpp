// The interface to the copy kernels, implemented in cuda/, or in cpu/no_launch.cpp in a
// build without CUDA.
#pragma once

#include <cstddef>
#include <cstdint>

#include "copy/packed_piece.hpp"
#include "copy/step_list.hpp"
#include "copy/strip.hpp"
#include "kvferry/device.hpp"
#include "layout/plan.hpp"

namespace kvferry::detail::gpu {

/// An image up to this size is passed in the launch parameters. That needs no upload, and a graph
/// can capture it.
constexpr std::size_t kMaxInlineImageBytes = 31U << 10U;

inline bool needs_upload(const Plan& plan) { return plan.image().size() > kMaxInlineImageBytes; }

/// Enqueues one kernel that runs `chunk` of the plan. Call within a `DeviceScope`. If
/// `needs_upload(plan)`, `uploaded` is the plan's image in device memory. `uploaded` and `linear`
/// must outlive the kernel.
void launch_plan(const Plan& plan, Chunk chunk, std::byte* linear, const std::byte* uploaded,
                 int device, Stream stream);

/// CUDA would otherwise load each of `launch_plan`'s kernels at its first launch. Call within a
/// `DeviceScope`.
void load_plan_kernels();

constexpr unsigned kMaxPartialSums = 4096;

/// Enqueues one kernel that computes the checksum of a gather's or a scatter's cells. `uploaded` is
/// the plan's image in device memory. Returns how many `partial_sums`, in pinned memory, the kernel
/// writes; their total is the checksum.
unsigned launch_sum(const Plan& plan, const std::byte* uploaded, std::uint64_t* partial_sums,
                    Stream stream);

/// The bytes that one block of the two kernels below copies at a time. Such a block fills an SM.
constexpr std::uint64_t kSmTileBytes = 64U << 10U;

/// Enqueues one kernel that runs a plan's steps in order. The plan's image is in device memory.
void launch_steps(PlanView plan, StepList steps, unsigned sms, Stream stream);
/// Enqueues one kernel that copies strips, which are in device memory.
void launch_strips(StripList strips, unsigned blocks, Stream stream);

// The kernels that pack or unpack. Call within a `DeviceScope`. The plan's image, `pieces` and the
// counts of `spilled` tiles are in device memory, and the counts must start at 0.

/// Like `load_plan_kernels`.
void load_packing_kernels(int device);
/// Like `launch_steps`. There is one of `pieces` for each piece of the plan.
void launch_packed_steps(PlanView plan, StepList steps, packing::Direction direction,
                         const packing::PackedPiece* pieces, std::uint32_t* spilled, unsigned sms,
                         int device, Stream stream);
/// Gathers `chunk` into the buffer of `first`, or scatters it from there, on at most `sms` SMs.
void launch_packed_chunk(PlanView plan, Chunk chunk, packing::Direction direction,
                         packing::TileRef first, std::uint32_t* spilled, unsigned sms, int device,
                         Stream stream);

}  // namespace kvferry::detail::gpu
