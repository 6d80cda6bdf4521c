#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "runtime/os/event_loop.hpp"
#include "transport/frames.hpp"
#include "transport/tcp/tls_stream.hpp"

namespace kvferry::detail {

/// What all the connections of one agent share.
struct ConnectionContext {
  EventLoop* loop;
  const TlsContext* tls;
  Duration timeout;  ///< AgentOptions::timeout.
};

/// Carries frames over TLS, driven by the EventLoop. Nothing is sent or decoded before the peer has
/// proved the secret. Dropping the last pointer closes the connection, even from within a callback.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  /// Gets the callbacks of its connections, which it tells apart by an id of its choice.
  class Owner {
   public:
    Owner() = default;
    virtual ~Owner() = default;
    Owner(const Owner&) = delete;
    Owner& operator=(const Owner&) = delete;
    Owner(Owner&&) = delete;
    Owner& operator=(Owner&&) = delete;

    virtual void on_frame(std::uint64_t id, Frame& frame) = 0;
    /// The connection has ended, and makes no further call.
    virtual void on_failure(std::uint64_t id, const Error& error) = 0;
  };

  /// Connects and sends `join`. The owner's first frame is the Admit; a Refuse is a failure.
  static std::shared_ptr<Connection> dial(const ConnectionContext& context, const Address& address,
                                          const frame::Join& join);
  Connection(const ConnectionContext& context, Socket socket, TlsStream::Side side);

  /// Must be called before the EventLoop next polls.
  void set_owner(Owner& owner, std::uint64_t id);
  [[nodiscard]] const TlsStream& stream() const { return *stream_; }
  /// Ends the use of frames, and hands over the stream for raw bytes.
  std::unique_ptr<TlsStream> release_stream();

  /// The frame may be held back until `flush`. The owner hears of a failure later, from the loop.
  void send(const Frame& frame);
  void flush();
  /// Sends all frames and then the end of the stream. The peer then closes, which is a failure.
  void finish();

 private:
  static void drive(const std::weak_ptr<Connection>& connection);
  bool handle_next_frame();
  bool shake_hands();
  bool read_frame();
  void deliver(Frame& frame);
  void fail_later(const Error& error);
  void fail_now(const Error& error);

  ConnectionContext context_;
  TlsStream::Side side_;
  std::unique_ptr<TlsStream> stream_;  ///< Null once the connection has failed or was released.
  EventLoop::Subscription watch_;
  Owner* owner_ = nullptr;
  std::uint64_t id_ = 0;
  bool secure_ = false;      ///< The handshake has ended.
  bool first_frame_ = true;  ///< No frame has arrived yet.
  bool checks_user_ = false;
  bool finishing_ = false;
  bool output_broken_ = false;
  bool watches_output_ = false;
  std::string unencrypted_;  ///< Frames that wait for `flush`, each prefixed by its length.
  int unflushed_frames_ = 0;
  std::string incoming_;  ///< Has the size of the frame being read, or else of a length.
  std::size_t received_bytes_ = 0;
  bool has_length_ = false;
};

}  // namespace kvferry::detail
