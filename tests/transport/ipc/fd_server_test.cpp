#include "transport/ipc/fd_server.hpp"

#include <sys/mman.h>

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

using detail::borrow;
using detail::UniqueFd;

/// A file whose size tells what was asked for.
UniqueFd supply(std::uint64_t cache, std::uint64_t segment) {
  detail::require(cache == 7, "there is no cache ", cache);
  UniqueFd file(memfd_create("segment", MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(file.get(), static_cast<off_t>(segment)), 0);
  return file;
}

TEST(FdServer, LendsMoreFilesThanAProcessMayHaveOpen) {
  const detail::FdServer fd_server(supply);
  for (std::uint64_t segment = 0; segment < 2000; ++segment) {
    const UniqueFd file = borrow(fd_server.name(), 7, segment);
    ASSERT_EQ(lseek(file.get(), 0, SEEK_END), static_cast<off_t>(segment));
    ASSERT_LT(file.get(), 200);
  }
}

TEST(FdServer, SaysWhyNot) {
  std::string name;
  {
    const detail::FdServer fd_server(supply);
    name = fd_server.name();
    EXPECT_TRUE(is_error(error_of([&] { borrow(name, 8, 0); }), ErrorCode::system, {"no cache 8"}));
  }
  EXPECT_TRUE(is_error(error_of([&] { borrow(name, 7, 0); }), ErrorCode::system, {"namespace"}));
  EXPECT_TRUE(refused([&] { borrow("another-program", 7, 0); }, {"no socket of kvferry's"}));
}

TEST(FdServer, ABorrowerThatStopsHoldsUpOthersOnlyBriefly) {
  const detail::FdServer fd_server(supply);
  const auto silent =
      detail::UnixSocket::connect(detail::AbstractName{fd_server.name()}, detail::kNever);
  EXPECT_TRUE(borrow(fd_server.name(), 7, 1).valid());
}

}  // namespace
}  // namespace kvferry::test
