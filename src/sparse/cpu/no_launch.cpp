#include "runtime/require.hpp"
#include "sparse/backend.hpp"

namespace kvferry::detail::sparse {

Backend gpu_backend(int /*device*/, std::uint32_t /*slots*/, std::uint32_t /*wanted*/,
                    std::size_t /*shared_limit*/) {
  fail(ErrorCode::system, "this build of kvferry has no GPU support");
}

}  // namespace kvferry::detail::sparse
