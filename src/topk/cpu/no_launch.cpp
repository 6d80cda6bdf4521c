#include "runtime/require.hpp"
#include "topk/launch.hpp"

// In a build without CUDA no device's scope can be entered, so nothing gets here.
namespace kvferry::detail::topk {
namespace {

[[noreturn]] void absent() { fail(ErrorCode::system, "this build of kvferry has no GPU support"); }

}  // namespace

Chip chip_of(int) { absent(); }
std::uint32_t largest_cluster(Stream, std::uint32_t) { absent(); }
void launch(const Route&, const Problem&, Stream) { absent(); }

}  // namespace kvferry::detail::topk
