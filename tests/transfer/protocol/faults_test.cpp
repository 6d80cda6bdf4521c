// The protocol under wrong messages. simulator/ has the random schedules of cancels and failures.
#include "support/checks.hpp"
#include "support/network.hpp"
#include "support/rank.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;
namespace message = detail::message;

constexpr std::size_t kSender = 0;
constexpr std::size_t kReceiver = 1;
constexpr std::size_t kBystander = 2;
constexpr Range kFewTokens = range(0, 8);

/// Changes the messages of one type.
template <typename Body>
std::function<void(std::string&)> rewrite(const std::function<void(Body&)>& change) {
  return [change](std::string& bytes) {
    detail::Message decoded = detail::decode(bytes);
    if (auto* body = std::get_if<Body>(&decoded)) change(*body);
    detail::encode(decoded, bytes);
  };
}

/// Changes the message that is sent after `skipped` others.
std::function<void(std::string&)> nth(std::size_t skipped,
                                      const std::function<void(std::string&)>& change) {
  return [skipped, change](std::string& bytes) mutable {
    if (skipped-- == 0) change(bytes);
  };
}

class WrongMessages : public testing::Test {
 protected:
  /// Runs a transfer whose messages are changed, and returns the receiver's error. Whatever the
  /// error, every transfer must end, and the sender's link to a bystander must survive.
  std::optional<Error> error_with(std::function<void(std::string&)> change) {
    Network network(3);
    const Transfer& bystander = network.receive(kBystander, "other", target_, {kSender});
    network.settle();
    network.tamper(std::move(change));
    network.send(kSender, "req", held_, 5s);
    const Transfer& got = network.receive(kReceiver, "req", target_, {kSender});
    network.settle();
    network.tamper({});
    network.send(kSender, "other", held_);
    network.advance(6s);
    EXPECT_TRUE(no_error(bystander.error));
    EXPECT_EQ(network.leftovers(), "");
    return got.error;
  }

  /// The messages of a transfer in which nothing goes wrong.
  std::vector<std::string> transcript() {
    std::vector<std::string> messages;
    EXPECT_TRUE(no_error(error_with([&](const std::string& bytes) { messages.push_back(bytes); })));
    return messages;
  }

  Rank source_{bulky(1, 16)};
  Rank destination_{bulky(2, 16)};
  Span held_ = source_.hold({.tokens = kFewTokens});
  Span target_ = destination_.expect({.tokens = kFewTokens});
};

TEST_F(WrongMessages, AnotherVersionIsNamed) {
  const auto error = error_with(nth(0, [](std::string& bytes) { bytes[0] = 99; }));
  EXPECT_TRUE(is_error(error, ErrorCode::mismatch, {"versions 99"}));
}

TEST_F(WrongMessages, NoPrefixOfAMessageIsAMessage) {
  for (const std::string& bytes : transcript()) {
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      ASSERT_TRUE(refused([&] { detail::decode(bytes.substr(0, size)); }, {"cut short"}));
    }
  }
}

TEST_F(WrongMessages, AMalformedMessageClosesOnlyItsLink) {
  const std::vector<std::function<void(std::string&)>> faults = {
      [](std::string& bytes) { bytes.pop_back(); },
      [](std::string& bytes) { bytes += "junk"; },
      [](std::string& bytes) { bytes[2] = 100; },
  };
  const std::size_t count = transcript().size();
  for (std::size_t i = 0; i < count; ++i) {
    for (const auto& fault : faults) {
      EXPECT_TRUE(
          is_error(error_with(nth(i, fault)), ErrorCode::peer_lost, {"protocol was broken"}))
          << "message " << i;
    }
  }
}

TEST_F(WrongMessages, AMessageOutOfTurnEndsInBoundedTime) {
  const std::vector<std::string> messages = transcript();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    for (const std::string& other : messages) {
      if (other[2] == messages[i][2]) continue;
      EXPECT_TRUE(error_with(nth(i, [&](std::string& bytes) { bytes = other; })))
          << "message " << i;
    }
  }
}

TEST_F(WrongMessages, RandomDamageNeverReachesOutsideTheSpan) {
  const std::size_t count = transcript().size();
  Random random(1);
  for (int round = 0; round < 1500; ++round) {
    SCOPED_TRACE(round);
    error_with(nth(random.below(count), [&](std::string& bytes) {
      bytes[random.below(bytes.size())] =
          static_cast<char>(random.among({0, 1, 2, 64, 127, 128, 255}));
    }));
  }
  // The bystander's transfer comes last and restores the span's own cells, so any difference lies
  // outside the span.
  EXPECT_EQ(destination_.difference(), "");
  EXPECT_EQ(source_.difference(), "");
}

TEST_F(WrongMessages, OnlyCellsOnOfferAreServed) {
  const std::vector<std::function<void(detail::Box&)>> overreaches = {
      [](auto& box) { box.plane = 1; },
      [](auto& box) { box.layers = {2}; },
      [](auto& box) { box.layers = {1, 0}; },
      [](auto& box) { box.heads = range(1, 3); },
      [](auto& box) { box.heads = range(-1, 1); },
      [](auto& box) { box.rows.first = 1; },
      [](auto& box) { box.rows.first = -1; },
      [](auto& box) { box.rows = {.first = 0, .count = 2, .run = 1, .period = 8}; },
      [](auto& box) { box.rows.run = 0; },
  };
  for (const auto& overreach : overreaches) {
    const auto error =
        error_with(rewrite<message::Pull>([&](auto& pull) { overreach(pull.boxes.at(0)); }));
    EXPECT_TRUE(is_error(error, ErrorCode::peer_lost, {"not on offer"}));
  }
  EXPECT_TRUE(is_error(
      error_with(rewrite<message::Pull>([](auto& pull) { pull.boxes.push_back(pull.boxes[0]); })),
      ErrorCode::peer_lost, {"more than is on offer"}));
}

TEST_F(WrongMessages, CellsThatAreNotReadyAreNotServed) {
  Network network(2);
  network.tamper(
      rewrite<message::Offer>([](auto& offer) { offer.ready = detail::Readiness::whole(); }));
  const Transfer& sent = network.send(kSender, "req", held_, 5s, false);
  network.make_ready(sent, {.everywhere = kFewTokens.stop - 1});
  const Transfer& got = network.receive(kReceiver, "req", target_, {kSender});
  network.settle();
  EXPECT_TRUE(is_error(got.error, ErrorCode::peer_lost, {"not ready"}));
  EXPECT_EQ(sent.stats.launches, 0U);
}

TEST_F(WrongMessages, MessagesOverALimitAreRefused) {
  EXPECT_TRUE(is_error(error_with(rewrite<message::Ask>([](auto& ask) { ask.key.resize(1025); })),
                       ErrorCode::invalid_argument, {"key is 1025"}));
  EXPECT_TRUE(
      is_error(error_with(rewrite<message::Offer>([](auto& offer) { offer.meta.resize(65537); })),
               ErrorCode::peer_lost, {"meta is 65537"}));
  EXPECT_TRUE(is_error(
      error_with(nth(0, [](std::string& bytes) { bytes.resize(detail::kMaxMessageBytes + 1); })),
      ErrorCode::peer_lost, {"the limit is 67108864"}));
}

TEST_F(WrongMessages, AChunkMustFitItsRegion) {
  EXPECT_TRUE(
      is_error(error_with(rewrite<message::Pull>([](auto& pull) { pull.chunk_bytes <<= 8U; })),
               ErrorCode::peer_lost, {"do not fit the arena"}));
  EXPECT_TRUE(
      is_error(error_with(rewrite<message::Pull>([](auto& pull) { pull.chunk_bytes /= 2; })),
               ErrorCode::peer_lost, {"its grant was for"}));
}

TEST_F(WrongMessages, AnOfferIsCheckedLikeAUsersSpan) {
  const auto error = error_with(
      rewrite<message::Offer>([](auto& offer) { offer.span.tables.at(0).blocks.at(1) = 1000; }));
  EXPECT_TRUE(is_error(error, ErrorCode::peer_lost, {"block 1000"}));
}

TEST(Interleavings, ACloseAtAnyPointEndsAllOfBothSides) {
  Rank source(bulky(1));
  const Rank destination(bulky(2));
  const Span held = source.hold({.tokens = kFewTokens});
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    Network network(2, seed);
    network.send(kSender, "req", held, 1s);
    network.receive(kReceiver, "req", destination.span({.tokens = kFewTokens}), {kSender});
    for (std::uint64_t steps = seed / 4; steps > 0; --steps) network.step();
    network.close(seed % 2);
    network.settle();
    ASSERT_TRUE(network.protocol(seed % 2).idle()) << "seed " << seed;
    network.advance(2s);
    ASSERT_EQ(network.leftovers(), "") << "seed " << seed;
  }
}

}  // namespace
}  // namespace kvferry::test
