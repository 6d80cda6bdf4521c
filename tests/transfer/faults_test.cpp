// The protocol under wrong messages, and under random schedules of cancels and failures.
#include <deque>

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
constexpr Range kTokens = range(0, 8);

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
  /// Runs a transfer whose messages are changed, and returns the receiver's error. Whatever that
  /// is, all must end, and the sender's other link must live on.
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
  Span held_ = source_.hold({.tokens = kTokens});
  Span target_ = destination_.expect({.tokens = kTokens});
};

TEST_F(WrongMessages, AWrongSecretIsRefusedWithoutBeingRepeated) {
  const auto error =
      error_with(rewrite<message::Hello>([](auto& hello) { hello.secret = "guess"; }));
  EXPECT_TRUE(is_error(error, ErrorCode::mismatch, {"secrets differ"}));
  EXPECT_FALSE(is_error(error, ErrorCode::mismatch, {"guess"}));
}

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

TEST_F(WrongMessages, AMalformedOneCostsOnlyItsLink) {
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
  // The bystander's transfer comes last, and puts the span's own cells right.
  EXPECT_EQ(destination_.difference(), "");
  EXPECT_EQ(source_.difference(), "");
}

TEST_F(WrongMessages, OnlyCellsOnOfferAreServed) {
  const std::vector<std::function<void(detail::Box&)>> greeds = {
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
  for (const auto& greed : greeds) {
    const auto error =
        error_with(rewrite<message::Pull>([&](auto& pull) { greed(pull.boxes.at(0)); }));
    EXPECT_TRUE(is_error(error, ErrorCode::peer_lost, {"not on offer"}));
  }
  EXPECT_TRUE(is_error(
      error_with(rewrite<message::Pull>([](auto& pull) { pull.boxes.push_back(pull.boxes[0]); })),
      ErrorCode::peer_lost, {"more than is on offer"}));
}

TEST_F(WrongMessages, AChunkMustFitItsRegion) {
  EXPECT_TRUE(
      is_error(error_with(rewrite<message::Pull>([](auto& pull) { pull.chunk_bytes <<= 8U; })),
               ErrorCode::peer_lost, {"do not fit the arena"}));
  EXPECT_TRUE(
      is_error(error_with(rewrite<message::Pull>([](auto& pull) { pull.chunk_bytes /= 2; })),
               ErrorCode::peer_lost, {"its region has"}));
}

TEST_F(WrongMessages, AnOfferIsCheckedLikeAUsersSpan) {
  const auto error = error_with(
      rewrite<message::Offer>([](auto& offer) { offer.span.tables.at(0).blocks.at(1) = 1000; }));
  EXPECT_TRUE(is_error(error, ErrorCode::peer_lost, {"block 1000"}));
}

/// Requests among three nodes in all directions, with mishaps at random moments.
class Turmoil {
 public:
  explicit Turmoil(std::uint64_t seed) : random_(seed), network_(0, seed) {
    for (std::size_t node = 0; node < kNodes; ++node) {
      detail::ProtocolOptions options = Network::options();
      if (random_.one_in(4)) options.path = Path::direct;
      network_.add(options);
    }
    for (int i = 0; i < 3; ++i) add_request(std::to_string(i));
    random_.shuffle(starts_);
  }

  void run() {
    for (const auto& start : starts_) {
      transfers_.push_back(&start());
      for (std::size_t steps = random_.below(40); steps > 0; --steps) {
        network_.step();
        if (random_.one_in(100)) mishap();
      }
    }
    network_.advance(10s);
  }

  /// Returns how many receives succeeded.
  [[nodiscard]] int check() const {
    EXPECT_EQ(network_.leftovers(), "");
    int successes = 0;
    for (const Reader& reader : readers_) {
      EXPECT_TRUE(reader.rank.read() == reader.at_finish) << "blocks were written after the end";
      if (reader.transfer->error) continue;
      EXPECT_EQ(reader.rank.difference(), "");
      ++successes;
    }
    return successes;
  }

 private:
  static constexpr std::size_t kNodes = 3;

  struct Reader {
    Rank rank;
    const Transfer* transfer = nullptr;
    std::vector<std::byte> at_finish{};
  };

  static Transfer& at_end(Transfer& transfer, std::function<void()> call) {
    transfer.on_finish = std::move(call);
    if (transfer.done) transfer.on_finish();
    return transfer;
  }

  void add_request(const std::string& key) {
    const Request request{.tokens = range(0, random_.among({1, 5, 24}))};
    const std::size_t first = random_.below(kNodes);
    std::vector<std::size_t> sources = {first};
    if (random_.one_in(2)) sources.push_back((first + 1) % kNodes);
    for (const std::size_t node : sources) {
      Rank& rank = holders_.emplace_back(bulky(random_.bits(), request.tokens.stop));
      starts_.emplace_back([=, this, &rank]() -> Transfer& {
        // The engine reuses the blocks as soon as it has them back.
        return at_end(network_.send(node, key, rank.hold(request), random_.one_in(8) ? 200ms : 5s),
                      [&rank, request] { rank.hold({.tokens = request.tokens, .content = 99}); });
      });
    }
    const std::size_t receivers = 1 + random_.below(2);
    for (std::size_t i = 0; i < receivers; ++i) {
      Reader& reader =
          readers_.emplace_back(Reader{.rank = Rank(bulky(random_.bits(), request.tokens.stop))});
      starts_.emplace_back([=, this, &reader]() -> Transfer& {
        Transfer& got = network_.receive((first + 2 + i) % kNodes, key, reader.rank.expect(request),
                                         sources, static_cast<int>(receivers));
        reader.transfer = &got;
        return at_end(got, [&reader] { reader.at_finish = reader.rank.read(); });
      });
    }
  }

  void mishap() {
    const std::size_t node = random_.below(kNodes);
    switch (random_.below(5)) {
      case 0:
        network_.cut(node);
        break;
      case 1:
        network_.freeze(node);
        network_.advance(random_.one_in(2) ? 300ms : 2s);
        network_.thaw(node);
        break;
      case 2:
        network_.fail_next(random_.one_in(2) ? Network::Kind::gather : Network::Kind::write);
        break;
      default:
        network_.cancel(*transfers_[random_.below(transfers_.size())]);
    }
  }

  Random random_;
  Network network_;
  std::deque<Rank> holders_;
  std::deque<Reader> readers_;
  std::vector<std::function<Transfer&()>> starts_;
  std::vector<const Transfer*> transfers_;
};

TEST(Interleavings, EveryTransferEndsOnceAndSuccessMeansRightBytes) {
  int successes = 0;
  for (std::uint64_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Turmoil turmoil(seed);
    turmoil.run();
    successes += turmoil.check();
  }
  EXPECT_GT(successes, 400);
}

TEST(Interleavings, ACloseAtAnyPointEndsAllOfBothSides) {
  Rank source(bulky(1));
  const Rank destination(bulky(2));
  const Span held = source.hold({.tokens = kTokens});
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    Network network(2, seed);
    network.send(kSender, "req", held, 1s);
    network.receive(kReceiver, "req", destination.span({.tokens = kTokens}), {kSender});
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
