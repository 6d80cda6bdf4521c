#include "copy/launch.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail::gpu {
namespace {

[[noreturn]] void absent() { fail(ErrorCode::system, "this build of kvferry has no GPU kernels"); }

}  // namespace

void launch_plan(const Plan&, Chunk, std::byte*, const std::byte*, int, Stream) { absent(); }
unsigned launch_sum(const Plan&, const std::byte*, std::uint64_t*, Stream) { absent(); }
void launch_steps(PlanView, std::span<Step>, std::uint32_t*, Signal, unsigned, Stream) { absent(); }
void launch_strips(StripList, unsigned, Stream) { absent(); }

}  // namespace kvferry::detail::gpu
