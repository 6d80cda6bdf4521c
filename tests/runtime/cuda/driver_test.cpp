// Looks a function up in a stand-in for a driver that is older than the toolkit. It needs no GPU.
#include "runtime/cuda/driver.hpp"

#include <gtest/gtest.h>

#include <cstdint>
#include <string_view>

namespace {

constexpr unsigned kDriverVersion = 12080;

CUresult driver_get_version(int* version) {
  *version = kDriverVersion;
  return CUDA_SUCCESS;
}

}  // namespace

// The linker's --wrap sends the runtime's lookups here. A driver refuses versions above its own.
// NOLINTNEXTLINE(*-reserved-identifier,cert-dcl*,*-identifier-naming): the linker's name.
extern "C" cudaError_t __wrap_cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned version, std::uint64_t /*flags*/,
    cudaDriverEntryPointQueryResult* /*status*/) {
  if (version > kDriverVersion) return cudaErrorInvalidValue;
  const bool known = std::string_view(name) == "cuDriverGetVersion";
  *function = known ? reinterpret_cast<void*>(driver_get_version) : nullptr;
  return cudaSuccess;
}

namespace kvferry::test {
namespace {

TEST(CudaDriver, OneThatIsOlderThanTheToolkitLoads) {
  if (CUDA_VERSION <= kDriverVersion)
    GTEST_SKIP() << "no supported driver is older than this toolkit";
  int version = 0;
  detail::gpu::entry_point<decltype(cuDriverGetVersion)>("cuDriverGetVersion")(&version);
  EXPECT_EQ(version, kDriverVersion);
}

}  // namespace
}  // namespace kvferry::test
