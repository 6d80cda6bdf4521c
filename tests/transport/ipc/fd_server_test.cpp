#include "transport/ipc/fd_server.hpp"

#include <sys/mman.h>

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

using detail::fetch_segment_fd;
using detail::UniqueFd;

/// A file whose size tells what was asked for.
UniqueFd open_segment(std::uint64_t cache, std::uint64_t segment) {
  detail::require(cache == 7, "there is no cache ", cache);
  UniqueFd file(memfd_create("segment", MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(file.get(), static_cast<off_t>(segment)), 0);
  return file;
}

TEST(FdServer, ServesMoreFilesThanAProcessMayHaveOpen) {
  const detail::FdServer fd_server(open_segment);
  for (std::uint64_t segment = 0; segment < 2000; ++segment) {
    const UniqueFd file = fetch_segment_fd(fd_server.name(), 7, segment);
    ASSERT_EQ(lseek(file.get(), 0, SEEK_END), static_cast<off_t>(segment));
    ASSERT_LT(file.get(), 200);
  }
}

TEST(FdServer, ErrorsGiveTheirCause) {
  std::string name;
  {
    const detail::FdServer fd_server(open_segment);
    name = fd_server.name();
    EXPECT_TRUE(is_error(error_of([&] { fetch_segment_fd(name, 8, 0); }), ErrorCode::system,
                         {"no cache 8"}));
  }
  EXPECT_TRUE(
      is_error(error_of([&] { fetch_segment_fd(name, 7, 0); }), ErrorCode::system, {"namespace"}));
  EXPECT_TRUE(
      refused([&] { fetch_segment_fd("another-program", 7, 0); }, {"no socket of kvferry's"}));
}

TEST(FdServer, AClientThatStopsHoldsUpOthersOnlyBriefly) {
  const detail::FdServer fd_server(open_segment);
  const auto silent =
      detail::UnixSocket::connect(detail::AbstractName{fd_server.name()}, detail::kNever);
  EXPECT_TRUE(fetch_segment_fd(fd_server.name(), 7, 1).valid());
}

}  // namespace
}  // namespace kvferry::test
