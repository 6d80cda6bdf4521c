#include "transport/ipc/fd_server.hpp"

#include <sys/mman.h>

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

using detail::borrow;
using detail::Descriptor;

/// A file whose size tells what was asked for.
Descriptor supply(std::uint64_t cache, std::uint64_t segment) {
  detail::require(cache == 7, "there is no cache ", cache);
  Descriptor file(memfd_create("segment", MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(file.get(), static_cast<off_t>(segment)), 0);
  return file;
}

TEST(Lender, LendsMoreFilesThanAProcessMayHaveOpen) {
  const detail::Lender lender(supply);
  for (std::uint64_t segment = 0; segment < 2000; ++segment) {
    const Descriptor file = borrow(lender.name(), 7, segment);
    ASSERT_EQ(lseek(file.get(), 0, SEEK_END), static_cast<off_t>(segment));
    ASSERT_LT(file.get(), 200);
  }
}

TEST(Lender, SaysWhyNot) {
  std::string name;
  {
    const detail::Lender lender(supply);
    name = lender.name();
    EXPECT_TRUE(is_error(error_of([&] { borrow(name, 8, 0); }), ErrorCode::system, {"no cache 8"}));
  }
  EXPECT_TRUE(is_error(error_of([&] { borrow(name, 7, 0); }), ErrorCode::system, {"namespace"}));
  EXPECT_TRUE(refused([&] { borrow("another-program", 7, 0); }, {"no socket of kvferry's"}));
}

TEST(Lender, ABorrowerThatStopsHoldsUpOthersOnlyBriefly) {
  const detail::Lender lender(supply);
  const auto silent =
      detail::UnixSocket::connect(detail::AbstractName{lender.name()}, detail::kNever);
  EXPECT_TRUE(borrow(lender.name(), 7, 1).valid());
}

}  // namespace
}  // namespace kvferry::test
