#include "copy/launch.hpp"

#include <algorithm>
#include <cstring>

#include "copy/cuda/plan_kernel.cuh"
#include "copy/cuda/step_kernel.cuh"
#include "copy/cuda/strip_kernel.cuh"
#include "copy/cuda/sum_kernel.cuh"
#include "runtime/cuda/check.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail::gpu {
namespace {

// Chosen with bench/tune_copy.cu.
using PlanTileShape = TileShape<256, 4, 4>;

// One block fills an SM, so the number of blocks is the number of SMs taken from the model.
using SmTileShape = TileShape<1024, 4, 1>;
static_assert(SmTileShape::kBytes == kSmTileBytes);

// Far more blocks than are resident at once: a grid that just fills the GPU and loops is 7% slower.
constexpr std::uint64_t kMaxBlocksPerSm = 1024;

constexpr std::size_t kSmallImageBytes = 3968;
constexpr std::size_t kMediumImageBytes = 10240;

// A launch copies all its parameters, so callers pick the smallest `Bytes` that holds the image.
template <std::size_t Bytes>
void launch_inline(const Plan& plan, const PlanView& view, Chunk chunk, unsigned blocks,
                   Stream stream) {
  InlineImage<Bytes> image;
  std::memcpy(image.bytes, plan.image().data(), plan.image().size());
  run_inline_plan<PlanTileShape>
      <<<blocks, PlanTileShape::kThreads, 0, native(stream)>>>(view, chunk, image);
}

}  // namespace

void launch_plan(const Plan& plan, Chunk chunk, std::byte* linear, const std::byte* uploaded,
                 int device, Stream stream) {
  const std::uint64_t tiles = (chunk.size() + PlanTileShape::kBytes - 1) / PlanTileShape::kBytes;
  const auto sm_count = static_cast<std::uint64_t>(properties(device).sm_count);
  const auto blocks = static_cast<unsigned>(std::min(tiles, sm_count * kMaxBlocksPerSm));
  PlanView view = plan.view(chunk, linear);
  const std::size_t size = plan.image().size();
  if (needs_upload(plan)) {
    view.image = uploaded;
    run_uploaded_plan<PlanTileShape>
        <<<blocks, PlanTileShape::kThreads, 0, native(stream)>>>(view, chunk);
  } else if (size <= kSmallImageBytes) {
    launch_inline<kSmallImageBytes>(plan, view, chunk, blocks, stream);
  } else if (size <= kMediumImageBytes) {
    launch_inline<kMediumImageBytes>(plan, view, chunk, blocks, stream);
  } else {
    launch_inline<kMaxInlineImageBytes>(plan, view, chunk, blocks, stream);
  }
  check(cudaGetLastError(), "launch the copy kernel");
}

void load_plan_kernels() {
  const auto load = [](auto* kernel) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "load the copy kernel");
  };
  load(run_uploaded_plan<PlanTileShape>);
  load(run_inline_plan<PlanTileShape, kSmallImageBytes>);
  load(run_inline_plan<PlanTileShape, kMediumImageBytes>);
  load(run_inline_plan<PlanTileShape, kMaxInlineImageBytes>);
}

unsigned launch_sum(const Plan& plan, const std::byte* uploaded, std::uint64_t* partial_sums,
                    Stream stream) {
  const std::uint64_t tiles =
      (plan.linear_bytes() + PlanTileShape::kBytes - 1) / PlanTileShape::kBytes;
  const auto blocks = static_cast<unsigned>(std::min<std::uint64_t>(tiles, kMaxPartialSums));
  PlanView view = plan.view();
  view.image = uploaded;
  sum_plan<PlanTileShape>
      <<<blocks, PlanTileShape::kThreads, 0, native(stream)>>>(view, plan.whole(), partial_sums);
  check(cudaGetLastError(), "launch the checksum kernel");
  return blocks;
}

void launch_steps(PlanView plan, StepList steps, unsigned sms, Stream stream) {
  run_steps<SmTileShape><<<sms, SmTileShape::kThreads, 0, native(stream)>>>(plan, steps);
  check(cudaGetLastError(), "launch the copy kernel");
}

void launch_strips(StripList strips, unsigned blocks, Stream stream) {
  copy_strips<SmTileShape><<<blocks, SmTileShape::kThreads, 0, native(stream)>>>(strips);
  check(cudaGetLastError(), "launch the copy kernel");
}

}  // namespace kvferry::detail::gpu
