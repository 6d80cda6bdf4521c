#include "baselines/pointer_list.hpp"

namespace kvferry::baselines {

void launch_list_kernel(const Fragment*, std::size_t) {
  fail(ErrorCode::system, "this build of kvferry has no GPU kernels");
}

}  // namespace kvferry::baselines
