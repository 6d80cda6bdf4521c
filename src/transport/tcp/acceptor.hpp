#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "runtime/os/unique_fd.hpp"
#include "transport/tcp/connection.hpp"

namespace kvferry::detail {

/// The agent's port. It keeps each new connection until the peer has proved the secret and sent its
/// Join. Anyone can open such connections, so they are bounded in number, time and memory.
class Acceptor final : Connection::Owner {
 public:
  struct Callbacks {
    /// Takes over a connection and answers with Admit, or returns the reason to refuse it.
    std::function<std::string(const std::shared_ptr<Connection>&, const frame::Join&,
                              const std::string& peer)>
        on_join;
    std::function<void(const std::string& peer, const std::string& reason)> on_refusal;
  };

  static constexpr std::size_t kMaxPending = 128;

  Acceptor(const ConnectionContext& context, Socket listener, Callbacks callbacks);

  /// Has the port that the system chose, if none was asked for.
  [[nodiscard]] Address address() const { return listener_.local_address(); }
  /// Closes the pending connections, and each later one. The port stays bound.
  void stop();

 private:
  struct Pending {
    std::shared_ptr<Connection> connection;
    std::string peer;
    Time accepted;
    EventLoop::Subscription deadline;
    std::string refusal{};  ///< The answer to its Join, if that is already decided.
  };

  void resume();
  void pause();
  void accept_some();
  bool make_room();
  void add(Socket socket, std::string refusal);
  void drop(std::uint64_t id, const std::string& reason);
  void on_frame(std::uint64_t id, Frame& frame) override;
  void on_failure(std::uint64_t id, const Error& error) override { drop(id, error.what()); }

  ConnectionContext context_;
  Callbacks callbacks_;
  Socket listener_;
  /// Closed when the process has no descriptor left, so that a peer can still be told so.
  UniqueFd spare_descriptor_;
  EventLoop::Subscription wake_up_;  ///< The listener's watch, or the timer that ends a pause.
  std::map<std::uint64_t, Pending> pending_;  ///< Oldest first.
  std::uint64_t last_id_ = 0;
  bool stopped_ = false;
};

}  // namespace kvferry::detail
