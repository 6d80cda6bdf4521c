// How peers and requests share an agent: fairness, liveness and limits.
#include <algorithm>

#include "transfer/protocol/three_nodes.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

using Sharing = ThreeNodes;

TEST_F(Sharing, ASmallRequestDoesNotWaitForARoundOfLargeOnes) {
  std::vector<const Transfer*> large;
  for (int i = 0; i < 64; ++i) {
    send(std::to_string(i));
    large.push_back(&receive(std::to_string(i)));
  }
  while (network_.protocol(kReceiver).credits().in_use() == 0 ||
         network_.pending(Kind::message) > 10)
    ASSERT_TRUE(network_.step());
  int grants = 0;
  network_.tamper([&](const std::string& bytes) {
    grants += std::holds_alternative<detail::message::Grant>(detail::decode(bytes)) ? 1 : 0;
  });
  const Request small{.tokens = range(0, 12)};  // Several chunks.
  network_.send(kSender, "small", source_.span(small));
  const Transfer& got = network_.receive(kReceiver, "small", destination_.span(small), {kSender});
  while (!got.done) ASSERT_TRUE(network_.step());
  network_.tamper({});
  EXPECT_LT(grants, 32);
}

TEST_F(Sharing, ASmallRequestIsPassedNeitherByLastChunksNorByThoseGatheredAhead) {
  int keys = 0;
  const auto begin = [&](std::int64_t tokens) {
    const Request request{.tokens = range(0, tokens)};
    const std::string key = std::to_string(keys++);
    network_.send(kSender, key, source_.span(request));
    return &network_.receive(kReceiver, key, destination_.span(request), {kSender});
  };
  // The wire is the slowest part, so the sender is always as far ahead as it may be.
  const auto land_one = [&] {
    network_.hold(Kind::read);
    network_.settle();
    network_.hold_nothing();
    network_.step();
  };
  for (std::int64_t tokens = 2; tokens <= 9; ++tokens) {
    std::vector<const Transfer*> others;
    while (others.size() < 64) others.push_back(begin(tokens));
    while (!others[4]->done) land_one();
    const Transfer* small = begin(1);
    while (!small->done) land_one();
    EXPECT_LT(std::ranges::count(others, true, &Transfer::done), 32) << tokens << " tokens";
    network_.settle();
  }
}

TEST_F(Sharing, ASmallDirectCopyDoesNotWaitForAllLargeOnes) {
  const std::size_t node = add_direct_receiver();
  std::vector<const Transfer*> large;
  network_.hold(Kind::write);
  for (int i = 0; i < 64; ++i) {
    send(std::to_string(i));
    large.push_back(&receive(std::to_string(i), node));
  }
  network_.settle();
  const Request small{.tokens = range(0, 2)};
  network_.send(kSender, "small", source_.span(small));
  const Transfer& got = network_.receive(node, "small", destination_.span(small), {kSender});
  network_.settle();
  network_.hold_nothing();
  while (!got.done) ASSERT_TRUE(network_.step());
  EXPECT_LT(std::ranges::count(large, true, &Transfer::done), 32);
}

TEST_F(Sharing, APeerWithOneRequestGetsAsMuchAsOneWithMany) {
  std::vector<const Transfer*> many;
  for (int i = 0; i < 20; ++i) {
    send(std::to_string(i));
    many.push_back(&receive(std::to_string(i)));
  }
  int grants = 0;
  network_.tamper([&](const std::string& bytes) {
    grants += std::holds_alternative<detail::message::Grant>(detail::decode(bytes)) ? 1 : 0;
  });
  network_.send(kThird, "one", held_);
  const Transfer& one = network_.receive(kReceiver, "one", target_, {kThird});
  while (!one.done) ASSERT_TRUE(network_.step());
  network_.tamper({});
  EXPECT_LT(std::uint64_t(grants), 3 * one.stats.chunks);
}

TEST_F(Sharing, TwoStoppedSendersHoldUpNobodyElse) {
  const std::size_t fourth = add([](auto&) {});
  for (const std::size_t stopped : {kSender, kThird}) {
    network_.hold(Kind::gather);
    network_.send(stopped, Network::address(stopped), held_);
    network_.receive(kReceiver, Network::address(stopped), target_, {stopped});
    network_.settle();
    network_.freeze(stopped);
  }
  network_.hold_nothing();
  network_.send(fourth, "other", held_);
  const Transfer& other = network_.receive(kReceiver, "other", target_, {fourth});
  network_.settle();
  EXPECT_TRUE(succeeded(other));
}

TEST_F(Sharing, AStoppedReceiverWithALargerArenaHoldsUpNobodyElse) {
  const std::size_t greedy = add([](auto& options) { options.arena_bytes *= 16; });
  send("stuck");
  receive("stuck", greedy);
  network_.hold(Kind::announce);
  network_.settle();
  network_.freeze(greedy);
  network_.hold_nothing();
  send();
  const Transfer& got = receive();
  network_.settle();
  EXPECT_TRUE(succeeded(got));
}

TEST_F(Sharing, ASilentSourceAndAMissingKeyGiveDifferentErrors) {
  const Transfer& missing = receive("missing");
  network_.advance(2 * Network::kTimeout);
  EXPECT_TRUE(is_error(missing.error, ErrorCode::timeout, {"did not send this key"}));
  EXPECT_TRUE(network_.losses().empty());

  network_.freeze(kSender);
  const Transfer& unheard = receive("unheard");
  network_.advance(2 * Network::kTimeout);
  EXPECT_TRUE(
      is_error(unheard.error, ErrorCode::timeout, {"'unheard'", "node0", "no sign of life"}));
  ASSERT_EQ(network_.losses().size(), 1U);
  EXPECT_EQ(network_.losses()[0].peer, "node0");
}

TEST_F(Sharing, AReceiverThatVanishesBeforeTheSendLeavesNothingBehind) {
  receive();
  network_.settle();
  network_.crash(kReceiver, false);
  network_.advance(2 * Network::kTimeout);
  EXPECT_TRUE(network_.protocol(kSender).idle());
  EXPECT_TRUE(is_error(send().error, ErrorCode::timeout, {"'req'", "node1"}));
}

TEST_F(Sharing, BriefReceivesDoNotMakeALivePeerSeemSilent) {
  for (int i = 0; i < 100; ++i) {
    const Transfer& got = receive(std::to_string(i));
    network_.advance(50ms);
    network_.cancel(got);
  }
  EXPECT_TRUE(network_.losses().empty());
}

TEST_F(Sharing, APeerOverTheLimitIsRefusedAtOnceOnEitherSide) {
  const std::size_t limited = add([](auto& options) { options.max_peers = 1; });
  network_.send(limited, "first", held_);
  const Transfer& first = network_.receive(kReceiver, "first", target_, {limited});
  network_.settle();
  const Transfer& second = network_.receive(kThird, "second", target_, {limited});
  network_.settle();
  EXPECT_TRUE(succeeded(first));
  EXPECT_TRUE(
      is_error(second.error, ErrorCode::invalid_argument, {"'second'", "1 peers", "limit"}));

  const Transfer& wide = network_.receive(limited, "wide", target_, {kSender, kThird});
  EXPECT_TRUE(
      is_error(wide.error, ErrorCode::invalid_argument, {"'wide'", "2 peers", "limit is 1"}));
}

TEST_F(Sharing, APeerThatAsksForTooMuchAtOnceLosesItsLink) {
  const std::size_t limited = add([](auto& options) { options.max_open_transfers = 2; });
  network_.receive(kReceiver, "a", target_, {limited});
  network_.receive(kReceiver, "b", target_, {limited});
  const Transfer& third = network_.receive(kReceiver, "c", target_, {limited});
  network_.settle();
  EXPECT_TRUE(is_error(third.error, ErrorCode::peer_lost, {"more than 2 receives"}));
}

TEST_F(Sharing, HeartbeatsSlowDownOnceAPeerWithAShortTimeoutHasGone) {
  const std::size_t short_timeout = add([](auto& options) { options.timeout = 20ms; });
  send();
  receive("req", short_timeout);
  network_.settle();
  network_.close(short_timeout);
  const Transfer& sent = network_.send(kSender, "slow", held_, Network::kTtl, false);
  receive("slow");
  network_.advance(Network::kTimeout);
  int beats = 0;
  network_.tamper([&](const std::string& /*bytes*/) { ++beats; });
  network_.advance(Network::kTimeout);
  network_.tamper({});
  EXPECT_LE(beats, 10);
  network_.make_ready(sent);
}

TEST_F(Sharing, AMappingThatFailedIsTriedAgain) {
  const std::size_t node = add_direct_receiver();
  network_.fail_next(Kind::map);
  send("first");
  const Transfer& first = receive("first", node);
  network_.advance(6s);
  EXPECT_TRUE(is_error(first.error, ErrorCode::mismatch, {"the mapping failed"}));
  send("second");
  const Transfer& second = receive("second", node);
  network_.settle();
  EXPECT_TRUE(succeeded(second));
}

}  // namespace
}  // namespace kvferry::test
