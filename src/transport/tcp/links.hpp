#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "transport/tcp/connection.hpp"

namespace kvferry::detail {

/// The connections of an agent's links. Callbacks come only from the EventLoop.
class Links final : Connection::Owner {
 public:
  struct Callbacks {
    std::function<void(LinkId, Frame&)> on_frame;
    /// The link is gone; there is no need to close it.
    std::function<void(LinkId, const Error&)> on_loss;
  };

  Links(const ConnectionContext& context, Callbacks callbacks)
      : context_(context), callbacks_(std::move(callbacks)) {}

  /// Returns at once. Frames that are sent before the link is up are queued.
  void connect(LinkId link, const Address& address, const frame::Join& join);
  /// Makes an inbound link of a connection that has joined.
  LinkId adopt(std::shared_ptr<Connection> connection);
  /// No callback follows. With `linger`, frames that were already sent get a moment to arrive.
  void close(LinkId link, bool linger);

  /// The frame may be held back until `flush`. Does nothing for a link that is not open.
  void send(LinkId link, const Frame& frame);
  void flush();

  [[nodiscard]] bool is_open(LinkId link) const;
  /// Includes the links that linger.
  [[nodiscard]] std::size_t count() const { return links_.size(); }

 private:
  struct Link {
    std::shared_ptr<Connection> connection;  ///< Null if it could not even be opened.
    EventLoop::Subscription linger{};
  };

  void on_frame(std::uint64_t link, Frame& frame) override;
  void on_failure(std::uint64_t link, const Error& error) override;

  ConnectionContext context_;
  Callbacks callbacks_;
  std::unordered_map<LinkId, Link> links_;
  std::vector<LinkId> unflushed_;
  LinkId last_inbound_ = kInbound;
};

}  // namespace kvferry::detail
