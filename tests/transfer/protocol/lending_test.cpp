// The protocol on a lane that lends its chunks: the receiver scatters from the sender's arena.
#include "transfer/protocol/three_nodes.hpp"

namespace kvferry::test {
namespace {

class Lending : public ThreeNodes {
 protected:
  Lending() { network_.use_lane(detail::LaneKind::shared_memory); }

  std::uint64_t bytes_in_use(std::size_t node) {
    return network_.protocol(node).credits().in_use();
  }
};

TEST_F(Lending, ARegionStaysInUseUntilItsScatterHasEndedHoweverSlowThatIs) {
  network_.hold(Kind::write);
  const Transfer& sent = send();
  const Transfer& got = receive();
  network_.advance(5 * Network::kTimeout);
  EXPECT_GT(bytes_in_use(kSender), 0U);
  EXPECT_EQ(bytes_in_use(kReceiver), 0U);
  network_.release();
  EXPECT_TRUE(succeeded(sent) && succeeded(got));
  EXPECT_EQ(destination_.difference(), "");
  EXPECT_EQ(got.stats.lane, "shared_memory");
  EXPECT_EQ(got.stats.staging_bytes, 0U);
}

TEST_F(Lending, AReceiveFailsIfTheSenderTakesItsRegionsBackBeforeTheLastScatter) {
  const Request few{.tokens = range(0, 2)};
  network_.hold(Kind::write);
  network_.send(kSender, "req", source_.span(few));
  const Transfer& got = network_.receive(kReceiver, "req", destination_.span(few), {kSender});
  network_.settle();
  network_.close(kSender);
  network_.settle();
  EXPECT_EQ(bytes_in_use(kSender), 0U);
  EXPECT_FALSE(got.done);  // Its scatter may still write the blocks.
  network_.release();
  EXPECT_TRUE(got.error);
}

TEST_F(Lending, ChunksOfACancelledTransferComeBackFromASlowReceiverWithItsLinkIntact) {
  network_.hold(Kind::write);
  const Transfer& sent = send();
  receive();
  network_.settle();
  network_.cancel(sent);
  network_.advance(5 * Network::kTimeout);
  EXPECT_TRUE(sent.done);
  EXPECT_GT(bytes_in_use(kSender), 0U);
  EXPECT_TRUE(network_.losses().empty());
}

TEST_F(Lending, ChunksOfACancelledTransferAreTakenBackFromAStoppedReceiver) {
  network_.hold(Kind::write);
  const Transfer& sent = send();
  receive();
  network_.settle();
  network_.freeze(kReceiver);
  network_.cancel(sent);
  network_.advance(2 * Network::kTimeout);
  EXPECT_EQ(bytes_in_use(kSender), 0U);
}

TEST_F(Lending, ALaneIsChosenOnceAndWaitingForItIsNoTimeout) {
  network_.hold(Kind::lane);
  send("first");
  send("second");
  const Transfer& first = receive("first");
  const Transfer& second = receive("second");
  network_.advance(5 * Network::kTimeout);
  EXPECT_EQ(network_.pending(Kind::lane), 1U);
  network_.release();
  EXPECT_TRUE(succeeded(first) && succeeded(second));
}

TEST_F(Lending, AFasterLaneThatFailedIsTriedAgainLaterWithoutHoldingUpATransfer) {
  int count = 0;
  const auto lane_of_next = [&] {
    const std::string key = std::to_string(++count);
    send(key);
    const Transfer& got = receive(key);
    network_.settle();
    return got.stats.lane;
  };
  network_.use_lane(detail::LaneKind::tcp, "the sender had paused");
  EXPECT_EQ(lane_of_next(), "tcp");
  network_.use_lane(detail::LaneKind::shared_memory);
  network_.advance(std::chrono::seconds(59));
  EXPECT_EQ(lane_of_next() + lane_of_next(), "tcptcp");
  network_.advance(std::chrono::seconds(1));
  network_.hold(Kind::lane);
  EXPECT_EQ(lane_of_next(), "tcp");
  network_.release();
  EXPECT_EQ(lane_of_next(), "shared_memory");
}

}  // namespace
}  // namespace kvferry::test
