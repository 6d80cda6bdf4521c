// The two ends that tests of the transport use on loopback: a real Transport, and a peer that has
// the secret but sends whatever frames it is told to.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transfer/agent/transport.hpp"

namespace kvferry::test {

/// A transport, and what it has reported.
struct TransportPeer final : detail::Transport::Listener {
  static constexpr std::uint64_t kArenaBytes = 8U << 20U;

  explicit TransportPeer(const AgentOptions& options = {.secret = "secret"});

  void on_accept(detail::LinkId link, const std::string& /*peer*/) override { accepted = link; }
  void on_refusal(const std::string& /*peer*/, const std::string& reason) override {
    refusals.push_back(reason);
  }
  void on_loss(detail::LinkId /*link*/, const Error& cause) override { loss = cause; }
  void on_message(detail::LinkId /*link*/, std::string_view message) override {
    messages.emplace_back(message);
  }
  void on_lane(const detail::Route& /*route*/, detail::LaneChoice choice) override {
    lane = choice;
  }
  void on_chunk(detail::Transport::Announcement& announcement) override {
    take_chunk(announcement);
  }
  void on_complete(std::uint64_t operation, const std::string& failure) override {
    completed[operation] = failure;
  }

  void poll() { transport.poll(); }
  /// Opens a new link, which becomes `connected`.
  void connect(const detail::Address& address) { transport.connect(++connected, address); }

  detail::LinkId accepted = 0;
  detail::LinkId connected = 0;
  std::vector<std::string> refusals;
  std::optional<Error> loss;
  std::vector<std::string> messages;
  std::optional<detail::LaneChoice> lane;
  std::map<std::uint64_t, std::string> completed;
  std::function<void(detail::Transport::Announcement&)> take_chunk = [this](auto& announcement) {
    transport.release_chunk(announcement);
  };
  detail::Doorbell doorbell;
  detail::Arenas arenas{kArenaBytes, true};
  detail::Transport transport;
};

/// Polls the peers until `holds`, for at most a minute. Returns whether it came to hold.
template <typename... Peers>
bool poll_until(const std::function<bool()>& holds, Peers&... peers) {
  const detail::Time deadline = detail::Clock::now() + std::chrono::minutes(1);
  while (!holds()) {
    if (detail::Clock::now() > deadline) return false;
    (peers.poll(), ...);
  }
  return true;
}

/// One connection at a time, with the secret of a default TransportPeer.
class RawPeer final : detail::Connection::Owner {
 public:
  RawPeer();

  /// Both return once the transport has the link.
  void connect_to(TransportPeer& other);
  void accept_from(TransportPeer& other);
  void send(const detail::Frame& frame);
  /// Ends the connection, once `other` has read all frames or has closed it.
  void hang_up(TransportPeer& other);
  void poll() { loop_.poll(); }

  /// The frames that have arrived, without the protocol's messages.
  std::vector<detail::Frame> frames;

 private:
  void on_frame(std::uint64_t id, detail::Frame& frame) override;
  void on_failure(std::uint64_t /*id*/, const Error& /*error*/) override { connection_.reset(); }

  detail::Doorbell doorbell_;
  detail::EventLoop loop_{doorbell_};
  detail::TlsContext tls_{"secret"};
  detail::ConnectionContext context_{
      .loop = &loop_, .tls = &tls_, .timeout = std::chrono::minutes(1)};
  detail::Acceptor acceptor_;
  std::shared_ptr<detail::Connection> connection_;
};

}  // namespace kvferry::test
