#include "transport/ucx/rdma_host.hpp"

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

using detail::rdma_transports;

TEST(RdmaTransports, TheUsersChoiceIsKeptButNeverHasTcp) {
  EXPECT_EQ(rdma_transports(nullptr), "^tcp,sm");
  EXPECT_EQ(rdma_transports("rc,all"), "^tcp,sm");
  EXPECT_EQ(rdma_transports("^dc"), "^dc,tcp,sm");
  EXPECT_EQ(rdma_transports("rc,cuda"), "rc,cuda");
  EXPECT_EQ(rdma_transports("tcp,rc_verbs,\\tcp,ud:aux,tcp:aux,cma"), "rc_verbs,ud:aux");
  EXPECT_TRUE(
      is_error(error_of([] { rdma_transports("tcp,sm"); }), ErrorCode::system, {"'tcp,sm'"}));
}

}  // namespace
}  // namespace kvferry::test
