// Sending while prefill runs, meta, and checksums.
#include "support/scenario.hpp"
#include "transfer/protocol/three_nodes.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;
using detail::Readiness;

Readiness layer_up_to(int layer, std::int64_t stop) {
  return {.marks = {{.layer = layer, .stop = stop}}};
}

using Overlap = ThreeNodes;

TEST_F(Overlap, JustTheCellsThatAreReadyMove) {
  for (const std::size_t node : {kReceiver, add_direct_receiver()}) {
    const std::string key = Network::address(node);
    Rank source(bulky(3));
    Rank destination(bulky(4));
    const Request whole{.tokens = kTokens};
    const Transfer& sent = network_.send(kSender, key, source.span(whole), Network::kTtl, false);
    const Transfer& got = network_.receive(node, key, destination.span(whole), {kSender});
    for (const std::int64_t stop : {7, 40, 64}) {
      for (const int layer : {1, 0}) {
        EXPECT_FALSE(got.done);
        const Request part{.tokens = range(0, stop), .options = {.layers = {{layer}}}};
        source.hold(part);
        destination.expect(part);
        network_.make_ready(sent, layer_up_to(layer, stop));
        network_.advance(3 * Network::kTimeout);  // Waiting for prefill is no stall.
        EXPECT_EQ(destination.difference(), "");
      }
    }
    EXPECT_TRUE(succeeded(got));
    EXPECT_TRUE(succeeded(sent));
    EXPECT_EQ(sent.stats.bytes, target_.bytes());
  }
}

TEST_F(Overlap, ASlowReceiverTakesManyLayersInOneLaunch) {
  const Transfer& sent = network_.send(kSender, "req", held_, Network::kTtl, false);
  const Transfer& got = receive("req", add_direct_receiver());
  network_.hold(Kind::write);
  for (std::int64_t stop = 1; stop <= kTokens.stop; ++stop) {
    network_.make_ready(sent, {.everywhere = stop});
    network_.settle();
  }
  network_.release();
  EXPECT_EQ(got.stats.launches, 2U);
  EXPECT_EQ(destination_.difference(), "");
}

TEST_F(Overlap, TheLastMetaReachesAReceiverOfEarlyLayersOrOfNothing) {
  const Transfer& sent = network_.send(kSender, "req", held_, Network::kTtl, false);
  const Span early = destination_.span({.tokens = kTokens, .options = {.layers = {{0}}}});
  const Span nothing = destination_.span({.tokens = range(0, 0)});
  const std::size_t checking = add([](auto& options) { options.checksum = true; });
  const std::array got = {&network_.receive(kReceiver, "req", early, {kSender}, 3),
                          &network_.receive(checking, "req", early, {kSender}, 3),
                          &network_.receive(kThird, "req", nothing, {kSender}, 3)};
  network_.make_ready(sent, layer_up_to(0, kTokens.stop));
  network_.advance(3 * Network::kTimeout);
  network_.make_ready(sent, layer_up_to(1, kTokens.stop), "first token");
  network_.settle();
  for (const Transfer* each : got) {
    EXPECT_TRUE(succeeded(*each));
    EXPECT_EQ(each->meta, "first token");
  }
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(Overlap, AWavesPlanDoesNotGrowWithItsRequest) {
  const auto plan_bytes = [](std::int64_t tokens) {
    const Rank rank({.tokens = tokens});
    const Span span = rank.span({.tokens = range(0, tokens)});
    const detail::Box last{.layers = {0},
                           .heads = range(0, 2),
                           .rows = {.first = tokens - 8, .count = 8, .run = 8, .period = 8}};
    return detail::Plan::gather(*detail::Access::data(span), {last}).image().size();
  };
  EXPECT_EQ(plan_bytes(4096), plan_bytes(16));
}

TEST_F(Overlap, AnOfferThatExpiresNamesALayerThatWasNeverReady) {
  const Transfer& sent = network_.send(kSender, "req", held_, 5s, false);
  const Transfer& got = receive();
  network_.make_ready(sent, layer_up_to(0, kTokens.stop));
  network_.advance(6s);
  EXPECT_TRUE(is_error(sent.error, ErrorCode::timeout, {"before layer 1 was ready", "node1"}));
  EXPECT_TRUE(is_error(got.error, ErrorCode::timeout, {"before layer 1 was ready", "node0"}));
}

TEST_F(Overlap, APeerThatStopsDuringPrefillTimesOut) {
  for (const std::size_t silent : {kSender, kReceiver}) {
    const std::string key = Network::address(silent);
    const Transfer& sent = network_.send(kSender, key, held_, Network::kTtl, false);
    const Transfer& got = receive(key);
    network_.settle();
    network_.freeze(silent);
    network_.advance(2 * Network::kTimeout);
    EXPECT_TRUE(
        is_error((silent == kSender ? got : sent).error, ErrorCode::timeout, {"no sign of life"}));
    network_.release();
  }
}

TEST_F(Overlap, TheLatestMetaReachesEarlyAndLateReceivers) {
  const Transfer& sent = network_.send(kSender, "req", held_, Network::kTtl, false);
  const Transfer& early = receive("req", kReceiver, 2);
  network_.make_ready(sent, layer_up_to(0, 64), "first");
  network_.settle();
  network_.make_ready(sent, layer_up_to(1, 10), "second");
  network_.make_ready(sent);
  const Transfer& late = receive("req", kThird, 2);
  network_.settle();
  EXPECT_EQ(early.meta, "second");
  EXPECT_EQ(late.meta, "second");
}

TEST(RandomLayouts, MoveInWavesWithChecksums) {
  for (std::uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario = random_scenario(60000 + seed, {}, {});
    Network network(scenario.sources.size(), seed);
    detail::ProtocolOptions options = Network::options();
    options.checksum = true;
    options.path = seed % 2 == 0 ? Path::direct : Path::staged;
    std::vector<std::size_t> nodes;
    std::vector<const Transfer*> sends;
    for (const Span& source : scenario.sources) {
      nodes.push_back(nodes.size());
      sends.push_back(&network.send(nodes.back(), "req", source, Network::kTtl, false));
    }
    const Transfer& got = network.receive(network.add(options), "req", scenario.target, nodes);
    Random random(seed);
    for (int call = 0; call < 30; ++call) {
      const std::int64_t stop = random.between(0, scenario.target.tokens().stop);
      network.make_ready(*sends[random.below(sends.size())],
                         random.one_in(6) ? Readiness{.everywhere = stop}
                                          : layer_up_to(static_cast<int>(random.below(6)), stop));
      for (std::size_t steps = random.below(30); steps > 0; --steps) network.step();
    }
    for (const Transfer* sent : sends) network.make_ready(*sent);
    network.settle();
    EXPECT_TRUE(succeeded(got));
    EXPECT_EQ(scenario.destination.difference(), "");
    std::uint64_t bytes = 0;
    for (const Transfer* sent : sends) bytes += sent->stats.bytes;
    EXPECT_EQ(bytes, scenario.destination.cell_bytes());
  }
}

using Checksums = ThreeNodes;

TEST_F(Checksums, OneFlippedBitFailsBothSidesIfEitherChecks) {
  const std::size_t checking = add([](auto& options) { options.checksum = true; });
  for (const auto& [from, to] : {std::pair(kSender, checking), {checking, kReceiver}}) {
    const Transfer& sent = network_.send(from, "req", held_);
    const Transfer& got = network_.receive(to, "req", target_, {from});
    network_.damage_next_chunk();
    network_.settle();
    EXPECT_TRUE(is_error(sent.error, ErrorCode::mismatch, {"'req'", "checksum"}));
    EXPECT_TRUE(is_error(got.error, ErrorCode::mismatch, {"'req'", "checksum"}));
  }
}

TEST_F(Checksums, BlocksThatChangeUnderADirectReadAreNoticed) {
  send();
  const Transfer& got = receive("req", add([](auto& options) {
                                  options.checksum = true;
                                  options.path = Path::direct;
                                }));
  run_until(Kind::sum);
  source_.hold({.tokens = range(20, 21), .content = 2});
  network_.settle();
  EXPECT_TRUE(is_error(got.error, ErrorCode::mismatch, {"checksum"}));
}

TEST_F(Checksums, BlocksAreReleasedOnlyAfterTheirChecksum) {
  const Transfer& sent = send();
  const Transfer& got = receive("req", add([](auto& options) { options.checksum = true; }));
  network_.hold(
      [](const Network::Step& step) { return step.kind == Kind::sum && step.node == kSender; });
  network_.advance(5 * Network::kTimeout);
  EXPECT_FALSE(got.done);
  network_.cancel(sent);
  EXPECT_FALSE(sent.done);
  network_.release();
  EXPECT_TRUE(is_error(got.error, ErrorCode::cancelled));
}

}  // namespace
}  // namespace kvferry::test
