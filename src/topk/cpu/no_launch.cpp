#include "runtime/require.hpp"
#include "topk/launch.hpp"

// Implements topk/launch.hpp in a build without CUDA. Unreachable: `DeviceScope` throws first.
namespace kvferry::detail::topk {
namespace {

[[noreturn]] void fail_without_gpu() {
  fail(ErrorCode::system, "this build of kvferry has no GPU support");
}

}  // namespace

GpuCaps gpu_caps(int) { fail_without_gpu(); }
ClusterLimits cluster_limits(Stream, std::uint32_t) { fail_without_gpu(); }
void launch(const KernelRoute&, const Problem&, Stream) { fail_without_gpu(); }

}  // namespace kvferry::detail::topk
