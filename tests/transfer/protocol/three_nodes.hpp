#pragma once

#include <string>

#include "support/checks.hpp"
#include "support/network.hpp"
#include "support/rank.hpp"

namespace kvferry::test {

inline testing::AssertionResult succeeded(const Transfer& transfer) {
  return transfer.done ? no_error(transfer.error) : testing::AssertionFailure() << "it is not done";
}

/// A fixture with one request, and three protocols to move it between. Each test must leave the
/// protocols idle.
class ThreeNodes : public testing::Test {
 protected:
  using Kind = Network::Kind;

  static constexpr std::size_t kSender = 0;
  static constexpr std::size_t kReceiver = 1;
  static constexpr std::size_t kThird = 2;
  static constexpr Range kTokens = range(0, 64);  // Twice the arena.

  void TearDown() override {
    network_.release();
    EXPECT_EQ(network_.leftovers(), "");
  }

  Transfer& send(const std::string& key = "req", detail::Duration ttl = Network::kTtl) {
    return network_.send(kSender, key, held_, ttl);
  }

  Transfer& receive(const std::string& key = "req", std::size_t node = kReceiver,
                    int receivers = 1) {
    return network_.receive(node, key, target_, {kSender}, receivers);
  }

  /// Adds a node whose options are the defaults after `change`.
  std::size_t add(const std::function<void(detail::ProtocolOptions&)>& change) {
    detail::ProtocolOptions options = Network::options();
    change(options);
    return network_.add(options);
  }

  std::size_t add_direct_receiver() {
    return add([](auto& options) { options.path = Path::direct; });
  }

  void run_until(Kind kind) {
    while (network_.pending(kind) == 0) ASSERT_TRUE(network_.step());
  }

  Rank source_{bulky(1)};
  Rank destination_{bulky(2)};
  Span held_ = source_.hold({.tokens = kTokens});
  Span target_ = destination_.expect({.tokens = kTokens});
  Network network_{3};
};

}  // namespace kvferry::test
