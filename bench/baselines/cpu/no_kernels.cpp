// Stands in for the baselines' kernels in a build without CUDA.
#include "baselines/host_fragments.hpp"
#include "baselines/pointer_list.hpp"
#include "baselines/read_floor.hpp"

namespace kvferry::baselines {
namespace {

[[noreturn]] void fail_without_gpu() {
  fail(ErrorCode::system, "this build of kvferry has no GPU kernels");
}

}  // namespace

void launch_gather_kernel(void* const*, void* const*, std::size_t, std::size_t, unsigned, Stream) {
  fail_without_gpu();
}
void launch_list_kernel(const Fragment*, std::size_t) { fail_without_gpu(); }
void read_floor(const void*, std::size_t, Stream, ReadStyle) { fail_without_gpu(); }

}  // namespace kvferry::baselines
