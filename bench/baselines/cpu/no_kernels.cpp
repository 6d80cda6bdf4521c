#include "baselines/host_fragments.hpp"
#include "baselines/pointer_list.hpp"
#include "baselines/read_floor.hpp"

namespace kvferry::baselines {
namespace {

[[noreturn]] void absent() { fail(ErrorCode::system, "this build of kvferry has no GPU kernels"); }

}  // namespace

void launch_gather_kernel(void* const*, void* const*, std::size_t, std::size_t, unsigned, Stream) {
  absent();
}
void launch_list_kernel(const Fragment*, std::size_t) { absent(); }
void read_floor(const void*, std::size_t, Stream) { absent(); }

}  // namespace kvferry::baselines
