#include "transport/ucx/ucx_transport.hpp"

#include <thread>

#include "support/checks.hpp"
#include "support/random.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;
using detail::Address;
using detail::LinkId;
using detail::UcxTransport;

/// A transport on loopback, and what it has reported.
struct Peer final : UcxTransport::Listener {
  void on_accept(LinkId /*link*/, std::string_view /*peer*/) override { ++accepted; }
  void on_loss(LinkId /*link*/, std::string_view /*reason*/) override { ++lost; }
  void on_message(LinkId /*link*/, std::string_view message) override {
    messages.emplace_back(message);
  }
  void on_chunk(LinkId /*link*/, detail::ChunkTag /*tag*/, std::uint64_t /*bytes*/,
                UcxTransport::Announcement chunk) override {
    transport.drop_chunk(chunk);
  }
  void on_complete(std::uint64_t /*operation*/, std::string_view /*failure*/) override {}

  int accepted = 0;
  int lost = 0;
  std::vector<std::string> messages;
  UcxTransport transport{Address::parse("127.0.0.1", "listen"),
                         {.library = {}, .tcp_only = true, .loopback_only = true}};
};

class Transport : public testing::Test {
 protected:
  static constexpr LinkId kLink = 1;

  void connect() {
    client_.transport.connect(kLink, Address::parse(server_.transport.address(), "the server"));
  }

  bool poll_until_lost(const Peer& peer) {
    const detail::Time deadline = detail::Clock::now() + 60s;
    while (peer.lost == 0 && detail::Clock::now() < deadline) {
      for (Peer* each : {&client_, &server_}) each->transport.poll(*each);
    }
    return peer.lost == 1;
  }

  Peer client_;
  Peer server_;
};

TEST_F(Transport, MessagesOfAnySizeArriveInOrderBeforeALingeringClose) {
  connect();
  Random random(1);
  std::vector<std::string> sent;
  while (sent.size() < 40) {
    const auto bytes = static_cast<std::size_t>(random.among({1, 100, 70000, 1100000}));
    client_.transport.send(kLink, sent.emplace_back(bytes, static_cast<char>(sent.size())));
  }
  while (server_.messages.size() + 1 < sent.size() && client_.lost == 0) {
    for (Peer* each : {&client_, &server_}) each->transport.poll(*each);
  }
  client_.transport.send(kLink, sent.emplace_back("last words"));
  client_.transport.close(kLink, true);
  ASSERT_TRUE(poll_until_lost(server_));
  EXPECT_TRUE(server_.messages == sent);
}

TEST_F(Transport, AFlushedMessageArrivesThoughItsSenderNeverPollsAgain) {
  connect();
  client_.transport.send(kLink, "first");
  while (server_.messages.empty() && client_.lost == 0) {
    for (Peer* each : {&client_, &server_}) each->transport.poll(*each);
  }
  for (int i = 0; i < 100; ++i) {  // Let UCX finish setting up the connection.
    std::this_thread::sleep_for(1ms);
    for (Peer* each : {&client_, &server_}) each->transport.poll(*each);
  }
  for (int i = 0; i < 20; ++i) client_.transport.send(kLink, std::to_string(i));
  client_.transport.flush();
  const detail::Time deadline = detail::Clock::now() + 60s;
  while (server_.messages.size() < 21 && detail::Clock::now() < deadline)
    server_.transport.poll(server_);
  ASSERT_EQ(server_.messages.size(), 21U);
  EXPECT_EQ(server_.messages.back(), "19");
}

// UCX accepts the socket on a thread of its own, and the request follows once the client polls.
TEST_F(Transport, APeerThatIsHalfConnectedWhenListeningStopsIsTurnedAway) {
  connect();
  std::this_thread::sleep_for(50ms);
  server_.transport.stop_listening();
  EXPECT_TRUE(poll_until_lost(client_));
  EXPECT_EQ(server_.accepted, 0);
}

}  // namespace
}  // namespace kvferry::test
