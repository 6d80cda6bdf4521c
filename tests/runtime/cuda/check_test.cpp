// The messages for CUDA's errors, which need no GPU.
#include "runtime/cuda/check.hpp"

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

TEST(CudaErrors, AMissingKernelNamesTheSupportedCards) {
  for (const cudaError_t status :
       {cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction}) {
    const auto error = error_of([&] { detail::gpu::check(status, "launch it"); });
    EXPECT_TRUE(is_error(error, ErrorCode::system, {"launch it", "capability 8.0 or later"}));
  }
}

}  // namespace
}  // namespace kvferry::test
