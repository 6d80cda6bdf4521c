// Implements copy/launch.hpp in a build without CUDA.
#include "copy/launch.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail::gpu {
namespace {

[[noreturn]] void fail_without_gpu() {
  fail(ErrorCode::system, "this build of kvferry has no GPU kernels");
}

}  // namespace

void launch_plan(const Plan&, Chunk, std::byte*, const std::byte*, int, Stream) {
  fail_without_gpu();
}
void load_plan_kernels() { fail_without_gpu(); }
unsigned launch_sum(const Plan&, const std::byte*, std::uint64_t*, Stream) { fail_without_gpu(); }
void launch_steps(PlanView, StepList, unsigned, Stream) { fail_without_gpu(); }
void load_packing_kernels(int) { fail_without_gpu(); }
void launch_packed_steps(PlanView, StepList, packing::Direction, const packing::PackedPiece*,
                         std::uint32_t*, unsigned, int, Stream) {
  fail_without_gpu();
}
void launch_packed_chunk(PlanView, Chunk, packing::Direction, packing::TileRef, std::uint32_t*,
                         unsigned, int, Stream) {
  fail_without_gpu();
}
void launch_strips(StripList, unsigned, Stream) { fail_without_gpu(); }

}  // namespace kvferry::detail::gpu
