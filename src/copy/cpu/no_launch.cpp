#include "copy/launch.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail::gpu {

void launch_plan(const Plan&, Chunk, std::byte*, const std::byte*, int, Stream) {
  fail(ErrorCode::system, "this build of kvferry has no GPU kernels");
}

}  // namespace kvferry::detail::gpu
