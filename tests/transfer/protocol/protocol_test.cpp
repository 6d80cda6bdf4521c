// The protocol between well-behaved peers, one sequence of events at a time.
#include "transfer/protocol/three_nodes.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

using Protocol = ThreeNodes;

TEST_F(Protocol, ARequestLargerThanTheArenaStreamsThroughIt) {
  const Transfer& sent = send();
  const Transfer& got = receive();
  network_.settle();
  EXPECT_EQ(destination_.difference(), "");
  for (const Transfer* side : {&sent, &got}) {
    EXPECT_TRUE(succeeded(*side));
    EXPECT_EQ(side->stats.path, "staged");
    EXPECT_EQ(side->stats.bytes, target_.bytes());
    EXPECT_GT(side->stats.chunks, 2U);
    EXPECT_LE(side->stats.staging_bytes, Network::options().arena_bytes);
  }
}

TEST_F(Protocol, AReceiveMayComeBeforeItsSend) {
  const Transfer& got = receive();
  network_.advance(500ms);
  send();
  network_.settle();
  EXPECT_TRUE(succeeded(got));
  EXPECT_DOUBLE_EQ(got.stats.wait_seconds, 0.5);
  EXPECT_EQ(destination_.difference(), "");
}

TEST_F(Protocol, NothingIsTouchedBeforeBothStreamsAreReady) {
  const std::vector<std::byte> before = destination_.read();
  const Transfer& sent = network_.send(kSender, "req", held_, Network::kTtl, false);
  const Transfer& got = network_.receive(kReceiver, "req", target_, {kSender}, 1, false);
  network_.advance(5s);
  network_.make_ready(sent);
  network_.advance(5s);
  EXPECT_TRUE(destination_.read() == before);
  network_.make_ready(got);
  network_.settle();
  EXPECT_TRUE(succeeded(got));
  EXPECT_EQ(destination_.difference(), "");
}

TEST_F(Protocol, AChunkThatArrivesAfterACancelLeavesTheNextRequestIntact) {
  for (const Kind late : {Kind::announce, Kind::read}) {
    const std::string key = late == Kind::read ? "read" : "announced";
    const Transfer& sent = send(key);
    const Transfer& got = receive(key);
    network_.hold(late);
    network_.settle();
    ASSERT_GT(network_.pending(late), 0U);
    network_.cancel(got);
    ASSERT_TRUE(is_error(got.error, ErrorCode::cancelled, {key}));
    destination_.hold({.tokens = kTokens, .content = 2});
    network_.release();
    EXPECT_EQ(destination_.difference(), "");
    EXPECT_TRUE(is_error(sent.error, ErrorCode::cancelled, {"the receiver gave up"}));
  }
}

TEST_F(Protocol, BlocksAreReleasedOnlyOnceNoKernelTouchesThem) {
  for (const Kind kernel : {Kind::gather, Kind::write}) {
    const std::string key = kernel == Kind::gather ? "gather" : "write";
    const Transfer& sent = send(key);
    const Transfer& got = receive(key);
    const Transfer& busy = kernel == Kind::gather ? sent : got;
    network_.hold(kernel);
    network_.settle();
    network_.cancel(busy);
    network_.advance(10s);
    EXPECT_FALSE(busy.done);
    network_.release();
    EXPECT_TRUE(is_error(busy.error, ErrorCode::cancelled));
  }
}

TEST_F(Protocol, ARegionIsNotReusedUntilItsReadEnds) {
  send();
  const Transfer& got = receive();
  network_.hold(Kind::read);
  network_.settle();
  // It takes several peers to fill the arena.
  for (int more = 0; more < 3; ++more) {
    const std::size_t peer = network_.add(Network::options());
    network_.send(peer, "other", held_);
    network_.receive(kReceiver, "other", target_, {peer});
  }
  network_.settle();
  const std::uint64_t in_use = network_.protocol(kReceiver).credits().in_use();
  ASSERT_GT(in_use, 0U);
  network_.advance(10s);
  EXPECT_TRUE(got.error) << "the link should have been given up";
  EXPECT_EQ(network_.protocol(kReceiver).credits().in_use(), in_use);

  send("next");
  const Transfer& next = receive("next");
  network_.advance(10s);
  network_.release();
  EXPECT_TRUE(succeeded(next));
  EXPECT_EQ(destination_.difference(), "");
}

TEST_F(Protocol, AnOfferThatExpiresBeforeTheLastReadFailsTheReceive) {
  for (const std::size_t node : {kReceiver, add_direct_receiver()}) {
    const std::string key = Network::address(node);
    const Transfer& sent = send(key, 300ms);
    const Transfer& got = receive(key, node);
    run_until(node == kReceiver ? Kind::read : Kind::write);
    network_.freeze(node);
    network_.advance(400ms);
    ASSERT_TRUE(is_error(sent.error, ErrorCode::timeout, {key, "expired", "0.3 s"}));
    source_.hold({.tokens = kTokens, .content = node + 1});
    // The receiver reads all that it can before it learns of the expiry.
    network_.hold(Kind::message);
    network_.thaw(node);
    network_.settle();
    EXPECT_FALSE(got.done);
    network_.release();
    EXPECT_TRUE(is_error(got.error, ErrorCode::timeout, {"expired"}));
  }
}

TEST_F(Protocol, ALateReceiverLearnsWhyTheOfferIsGone) {
  const Transfer& expired = send("expired", 2s);
  send("read");
  receive("read");
  network_.advance(3s);
  EXPECT_TRUE(is_error(expired.error, ErrorCode::timeout, {"no receiver had come"}));
  const Transfer& late = receive("expired");
  const Transfer& second = receive("read");
  network_.settle();
  EXPECT_TRUE(is_error(late.error, ErrorCode::timeout, {"expired after"}));
  EXPECT_TRUE(is_error(second.error, ErrorCode::mismatch, {"single-use"}));
}

TEST_F(Protocol, BothSidesCancelAtOnceTenThousandTimes) {
  Random random(1);
  const Request request{.tokens = range(0, 1)};
  const Span held = source_.span(request);
  const Span target = destination_.span(request);
  int completed = 0;
  for (int round = 0; round < 10000; ++round) {
    const std::string key = std::to_string(round);
    const Transfer& sent = network_.send(kSender, key, held);
    const Transfer& got = network_.receive(kReceiver, key, target, {kSender});
    for (std::size_t steps = random.below(20); steps > 0; --steps) network_.step();
    network_.cancel(sent);
    network_.cancel(got);
    network_.settle();
    ASSERT_TRUE(sent.done && got.done) << "round " << round;
    ASSERT_TRUE(got.error || !sent.error) << "round " << round;
    completed += got.error ? 0 : 1;
  }
  EXPECT_GT(completed, 0);
  EXPECT_LT(completed, 10000);
}

TEST_F(Protocol, AKeyThatIsNeverSentTimesOut) {
  const Transfer& got = receive("missing");
  network_.advance(Network::kTimeout - 1ms);
  EXPECT_FALSE(got.done);
  network_.advance(500ms);
  EXPECT_TRUE(is_error(got.error, ErrorCode::timeout, {"'missing'", "node0", "1 s"}));
}

TEST_F(Protocol, QueueingNeverTimesOut) {
  for (const Kind slow : {Kind::gather, Kind::write}) {
    std::vector<const Transfer*> all;
    for (int i = 0; i < 5; ++i) {
      const std::string key = detail::concat(static_cast<int>(slow), "-", i);
      all.push_back(&send(key));
      all.push_back(&receive(key));
    }
    network_.hold(slow);
    network_.advance(20 * Network::kTimeout);
    network_.release();
    for (const Transfer* transfer : all) EXPECT_TRUE(succeeded(*transfer));
  }
}

TEST_F(Protocol, HeartbeatsFitThePeersShorterTimeout) {
  detail::ProtocolOptions short_timeout = Network::options();
  short_timeout.timeout = 40ms;
  send();
  const Transfer& got = receive("req", network_.add(short_timeout));
  network_.hold(Kind::gather);
  network_.advance(2s);
  network_.release();
  EXPECT_TRUE(succeeded(got));
}

TEST_F(Protocol, APeerThatFallsSilentAtAnyPointTimesOut) {
  const Request request{.tokens = range(0, 2)};
  for (const std::size_t silent : {kSender, kReceiver}) {
    for (std::uint64_t steps = 0; steps < 60; ++steps) {
      Network network(2, steps);
      const Transfer& sent = network.send(kSender, "req", source_.span(request), 10s);
      const Transfer& got =
          network.receive(kReceiver, "req", destination_.span(request), {kSender});
      for (std::uint64_t i = 0; i < steps; ++i) network.step();
      network.freeze(silent);
      // A sender that has not been asked yet has only its ttl to go by.
      network.advance(silent == kReceiver && steps < 4 ? 11s : 2 * Network::kTimeout);
      const Transfer& waiting = silent == kSender ? got : sent;
      ASSERT_TRUE(waiting.done) << "node " << silent << " fell silent after " << steps << " steps";
      if (waiting.error) {
        EXPECT_TRUE(is_error(waiting.error, ErrorCode::timeout, {"'req'"}));
      }
    }
  }
}

TEST_F(Protocol, AnIdleAgentHasNoDeadline) {
  {
    Rank brief(bulky(3));
    network_.send(kSender, "req", brief.hold({.tokens = kTokens}));
    receive();
    network_.settle();
  }
  network_.advance(5s);
  EXPECT_EQ(network_.protocol(kSender).deadline(), detail::kNever);
  EXPECT_EQ(network_.protocol(kReceiver).deadline(), detail::kNever);
}

TEST_F(Protocol, TrafficBothWaysDoesNotDeadlock) {
  Rank returned(bulky(3));
  const Span back = returned.expect({.tokens = kTokens});
  std::vector<const Transfer*> all;
  for (const char* key : {"a", "b", "c"}) {
    all.insert(all.end(), {&send(key), &receive(key), &network_.send(kReceiver, key, held_),
                           &network_.receive(kSender, key, back, {kReceiver})});
  }
  network_.hold(Kind::gather);  // Both sides first grant all that they can.
  network_.settle();
  network_.release();
  for (const Transfer* transfer : all) EXPECT_TRUE(succeeded(*transfer));
  EXPECT_EQ(destination_.difference(), "");
  EXPECT_EQ(returned.difference(), "");
}

TEST_F(Protocol, ALargeRequestIsNotStarvedBySmallOnes) {
  const Request small{.tokens = range(0, 1)};
  send();
  const Transfer& large = receive();
  std::vector<const Transfer*> open;
  int started = 0;
  while (!large.done && started < 3000) {
    std::erase_if(open, [](const Transfer* transfer) { return transfer->done; });
    if (open.size() < 40) {
      const std::string key = std::to_string(started++);
      network_.send(kSender, key, source_.span(small));
      open.push_back(&network_.receive(kReceiver, key, destination_.span(small), {kSender}));
    }
    network_.step();
  }
  EXPECT_TRUE(succeeded(large));
}

TEST_F(Protocol, ASendEndsWhenAllReceiversHaveReadOrDeclined) {
  network_.decline(kThird, "req", kSender, 3);
  network_.settle();
  const Transfer& sent = send();
  const Transfer& got = receive("req", kReceiver, 3);
  network_.settle();
  EXPECT_TRUE(succeeded(got));
  EXPECT_FALSE(sent.done);
  network_.decline(network_.add(Network::options()), "req", kSender, 3);
  network_.settle();
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(Protocol, RenewalsExtendAnOfferUpToItsLimit) {
  const Transfer& fixed = send("fixed", 2s);
  const Transfer& dropped = network_.send(kSender, "dropped", held_, 2s, true, 7s);
  const Transfer& kept = network_.send(kSender, "kept", held_, 2s, true, 7s);
  for (int second = 0; second < 8; ++second) {
    network_.renew(kReceiver, "fixed", kSender);
    if (second <= 2) network_.renew(kReceiver, "dropped", kSender);
    network_.renew(kReceiver, "kept", kSender);
    network_.renew(kReceiver, "never sent", kSender);
    network_.settle();
    network_.advance(500ms);
    EXPECT_EQ(fixed.done, second >= 2) << second;
    EXPECT_EQ(dropped.done, second >= 4) << second;
    EXPECT_EQ(kept.done, second >= 7) << second;
    network_.advance(500ms);
  }
  EXPECT_TRUE(is_error(kept.error, ErrorCode::timeout, {"expired"}));
}

TEST_F(Protocol, ARecallEndsOnlyAnOfferThatNobodyWants) {
  const Transfer& unwanted = send("unwanted");
  const Transfer& renewed = send("renewed");
  const Transfer& asked = send("asked");
  network_.renew(kReceiver, "renewed", kSender);
  receive("asked", kReceiver, 2);
  network_.settle();
  for (const char* key : {"unwanted", "renewed", "asked", "never sent"})
    network_.recall(kSender, key);
  EXPECT_TRUE(is_error(unwanted.error, ErrorCode::cancelled, {"recalled"}));
  receive("renewed");
  network_.decline(kThird, "asked", kSender, 2);
  network_.settle();
  EXPECT_TRUE(succeeded(renewed));
  EXPECT_TRUE(succeeded(asked));
}

TEST_F(Protocol, ADeclineMayComeBeforeItsSend) {
  network_.decline(kReceiver, "req", kSender);
  network_.advance(10s);
  const Transfer& sent = send();
  EXPECT_TRUE(succeeded(sent));
  EXPECT_EQ(sent.stats.path, "none");
}

TEST_F(Protocol, AStragglerThatIsNotNeededIsNotWaitedFor) {
  send();
  const Transfer& got = network_.receive(kReceiver, "req", target_, {kThird, kSender});
  network_.advance(Network::kTimeout / 2);
  EXPECT_TRUE(succeeded(got));
  EXPECT_EQ(destination_.difference(), "");
  EXPECT_TRUE(succeeded(network_.send(kThird, "req", held_))) << "it was told before its send";
}

TEST_F(Protocol, AStragglerThatIsNeededIsWaitedFor) {
  network_.send(kSender, "req", source_.span({.tokens = range(0, 30)}));
  const Transfer& got = network_.receive(kReceiver, "req", target_, {kThird, kSender});
  network_.advance(Network::kTimeout / 2);
  EXPECT_FALSE(got.done);
  network_.send(kThird, "req", source_.span({.tokens = range(30, 64)}));
  network_.settle();
  EXPECT_TRUE(succeeded(got));
  EXPECT_EQ(destination_.difference(), "");
}

TEST_F(Protocol, AMismatchIsReportedWithoutWaitingForAStraggler) {
  const Rank other({});
  network_.send(kSender, "req", other.span({.tokens = kTokens}));
  const Transfer& got = network_.receive(kReceiver, "req", target_, {kThird, kSender});
  network_.advance(Network::kTimeout / 2);
  EXPECT_TRUE(is_error(got.error, ErrorCode::mismatch, {"'k'", "bfloat16"}));
}

TEST_F(Protocol, ReceiversOfAKeyThatIsNotYetSentAreRemembered) {
  network_.decline(kReceiver, "req", kSender, 2);
  network_.advance(4min);
  network_.decline(kThird, "req", kSender, 2);
  network_.advance(4min);
  EXPECT_TRUE(succeeded(send()));
}

TEST_F(Protocol, AStoppedPeerHoldsUpNobodyElseAndFailsAllAtOnce) {
  std::vector<const Transfer*> stuck;
  network_.hold(Kind::gather);
  for (int i = 0; i < 40; ++i) {
    send(std::to_string(i));
    stuck.push_back(&receive(std::to_string(i)));
  }
  network_.settle();
  network_.freeze(kSender);
  network_.hold_nothing();
  network_.send(kThird, "other", held_);
  const Transfer& other = network_.receive(kReceiver, "other", target_, {kThird});
  network_.settle();
  EXPECT_TRUE(succeeded(other));
  network_.advance(2 * Network::kTimeout);
  for (const Transfer* got : stuck) EXPECT_TRUE(is_error(got->error, ErrorCode::timeout));
}

TEST_F(Protocol, ContextParallelRunsOfVeryUnequalLengths) {
  for (const auto& [from, to] : {std::pair(1, 40), {40, 1}, {2, 33}, {48, 3}}) {
    const auto shape = [](std::int64_t rank, std::int64_t size, std::int64_t run) {
      return RankShape{.tokens = 200, .token_shard = {.rank = rank, .size = size, .run = run}};
    };
    const Request request{.tokens = range(3, 197)};
    const std::string key = std::to_string(from);
    Rank even(shape(0, 2, from));
    Rank odd(shape(1, 2, from));
    Rank destination(shape(1, 3, to));
    network_.send(kSender, key, even.hold(request));
    network_.send(kThird, key, odd.hold(request));
    const Transfer& got =
        network_.receive(kReceiver, key, destination.expect(request), {kSender, kThird});
    network_.settle();
    EXPECT_TRUE(succeeded(got));
    EXPECT_EQ(destination.difference(), "");
  }
}

TEST_F(Protocol, ReceiversMustAgreeOnTheirNumber) {
  const Transfer& sent = send();
  const Transfer& first = receive("req", kReceiver, 2);
  network_.settle();
  const Transfer& second = receive("req", kThird, 3);
  network_.settle();
  EXPECT_TRUE(succeeded(first));
  EXPECT_TRUE(is_error(second.error, ErrorCode::mismatch, {"receivers is 3", "said 2"}));
  network_.advance(Network::kTtl);
  EXPECT_TRUE(is_error(sent.error, ErrorCode::timeout, {"1 of 2 receivers"}));
}

TEST_F(Protocol, SourcesThatDoNotCoverTheSpanFailBothSidesBeforeAByteMoves) {
  const std::vector<std::byte> before = destination_.read();
  const Transfer& sent = network_.send(
      kSender, "req", source_.span({.tokens = kTokens, .options = {.layers = {{0}}}}));
  const Transfer& got = receive();
  network_.settle();
  EXPECT_TRUE(is_error(got.error, ErrorCode::mismatch, {"'req'", "'k'", "layer 1", "head 0"}));
  EXPECT_TRUE(is_error(sent.error, ErrorCode::mismatch, {"layer 1"}));
  EXPECT_TRUE(destination_.read() == before);
}

TEST_F(Protocol, AKernelThatFailsEndsBothSides) {
  for (const Kind kernel : {Kind::gather, Kind::write}) {
    const std::string key = kernel == Kind::gather ? "gather" : "write";
    const Transfer& sent = send(key);
    const Transfer& got = receive(key);
    network_.fail_next(kernel);
    network_.settle();
    EXPECT_TRUE(is_error(sent.error, ErrorCode::system, {key, "the kernel failed"}));
    EXPECT_TRUE(is_error(got.error, ErrorCode::system, {key, "the kernel failed"}));
  }
}

TEST_F(Protocol, ALostPeerFailsAtOnceAndCanReconnect) {
  const Transfer& sent = send();
  const Transfer& got = receive();
  run_until(Kind::read);
  network_.cut(kSender);
  network_.settle();
  EXPECT_TRUE(is_error(sent.error, ErrorCode::peer_lost, {"node1"}));
  EXPECT_TRUE(is_error(got.error, ErrorCode::peer_lost, {"node0"}));
  send("next");
  const Transfer& next = receive("next");
  network_.settle();
  EXPECT_TRUE(succeeded(next));
  EXPECT_EQ(destination_.difference(), "");
}

}  // namespace
}  // namespace kvferry::test
