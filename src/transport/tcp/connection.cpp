#include "transport/tcp/connection.hpp"

#include <cstring>
#include <utility>

#include "transport/tcp/socket_owner.hpp"

namespace kvferry::detail {
namespace {

using FrameLength = std::uint32_t;

// Without a secret anyone can pass the handshake, and the user is checked only after this frame.
constexpr std::size_t kMaxFirstFrameBytes = 4096;
constexpr std::size_t kMaxFrameBytes = kMaxMessageBytes + kMaxFirstFrameBytes;
constexpr std::size_t kMaxUnsentBytes = 4 * kMaxMessageBytes;
constexpr std::size_t kMaxIdleBufferBytes = 1U << 20U;
// A batch costs both sides a system call, but a long batch delays its first frame.
constexpr int kMaxFramesPerBatch = 8;
// One busy peer must not keep the agent from its other work.
constexpr int kMaxFramesPerTurn = 64;

void clear_and_trim(std::string& buffer) {
  buffer.clear();
  if (buffer.capacity() > kMaxIdleBufferBytes) buffer.shrink_to_fit();
}

}  // namespace

std::shared_ptr<Connection> Connection::dial(const ConnectionContext& context,
                                             const Address& address, const frame::Join& join) {
  auto connection =
      std::make_shared<Connection>(context, Socket::connect(address), TlsStream::Side::client);
  // A stream of a lane goes to the port whose user the link has checked.
  connection->checks_user_ = !context.tls->has_secret() && join.token.empty();
  connection->send(join);
  // The socket becomes writable once it is connected, which starts the handshake.
  connection->watches_output_ = true;
  context.loop->set_interest(connection->stream_->socket().descriptor(),
                             EventLoop::Interest::input_and_output);
  return connection;
}

Connection::Connection(const ConnectionContext& context, Socket socket, TlsStream::Side side)
    : context_(context),
      side_(side),
      stream_(std::make_unique<TlsStream>(*context.tls, std::move(socket), side)),
      watch_(
          context.loop->watch(stream_->socket().descriptor(), [this] { drive(weak_from_this()); })),
      incoming_(sizeof(FrameLength), '\0') {
  stream_->socket().keep_alive(context.timeout);
}

void Connection::set_owner(Owner& owner, std::uint64_t id) {
  owner_ = &owner;
  id_ = id;
}

std::unique_ptr<TlsStream> Connection::release_stream() {
  flush();
  watch_.reset();
  return std::move(stream_);
}

void Connection::send(const Frame& frame) {
  const std::size_t start = unencrypted_.size();
  Writer writer(unencrypted_, Encoding::extensible);
  writer.put(FrameLength{0});
  writer.put(frame);
  const std::size_t bytes = unencrypted_.size() - start - sizeof(FrameLength);
  if (bytes > kMaxFrameBytes) {
    unencrypted_.resize(start);
    fail_later({ErrorCode::peer_lost,
                concat("a message of ", bytes, " B is over the limit of ", kMaxMessageBytes)});
    return;
  }
  const auto length = static_cast<FrameLength>(bytes);
  std::memcpy(&unencrypted_[start], &length, sizeof length);
  if (++unflushed_frames_ == kMaxFramesPerBatch) flush();
}

void Connection::flush() {
  unflushed_frames_ = 0;
  if (!stream_ || !secure_) return;
  bool sent_all = true;
  try {
    if (!output_broken_ && !unencrypted_.empty()) stream_->write(unencrypted_);
    sent_all = output_broken_ || stream_->flush();
  } catch (const Error& error) {
    // If the peer has closed, its last frames may be unread. Reading will then find the end too.
    output_broken_ = true;
    if (error.code() != ErrorCode::peer_lost) fail_later(error);
  }
  clear_and_trim(unencrypted_);
  if (stream_->unsent_bytes() > kMaxUnsentBytes)
    fail_later({ErrorCode::peer_lost, "the peer has stopped reading"});
  if (sent_all && finishing_) stream_->socket().end_output();
  if (std::exchange(watches_output_, !sent_all) == sent_all) {
    context_.loop->set_interest(
        stream_->socket().descriptor(),
        sent_all ? EventLoop::Interest::input : EventLoop::Interest::input_and_output);
  }
}

void Connection::finish() {
  finishing_ = true;
  flush();
}

// Holds the connection for one frame at a time, because the owner may drop it on any frame.
void Connection::drive(const std::weak_ptr<Connection>& connection) {
  for (int frames = 1;; ++frames) {
    const std::shared_ptr<Connection> self = connection.lock();
    if (!self || !self->stream_ || !self->handle_next_frame()) return;
    if (frames == kMaxFramesPerTurn) {
      // The rest may lie in the stream's buffer, where the loop cannot see it.
      self->context_.loop->post([connection] { drive(connection); });
      return;
    }
  }
}

/// Returns whether there was a frame.
bool Connection::handle_next_frame() {
  Frame frame;
  try {
    if (!secure_ && !shake_hands()) return false;
    if (watches_output_ || first_frame_) flush();
    if (!read_frame()) return false;
    frame = from_wire<Frame>(incoming_);
  } catch (const std::exception&) {
    const Error error = current_error();
    fail_now(error.code() == ErrorCode::invalid_argument ? broken_protocol(error) : error);
    return false;
  }
  deliver(frame);
  clear_and_trim(incoming_);
  incoming_.resize(sizeof(FrameLength));
  return true;
}

bool Connection::shake_hands() {
  try {
    secure_ = stream_->handshake();
  } catch (const Error& error) {
    // The alert tells the peer why. A failure to send it would hide the cause.
    try {
      stream_->flush();
    } catch (const Error&) {
      throw Error(error);
    }
    throw;
  }
  // A handshake's messages are far smaller than the empty buffer of a new socket.
  if (!stream_->flush()) throw peer_gone("it does not read");
  if (std::exchange(watches_output_, false))
    context_.loop->set_interest(stream_->socket().descriptor(), EventLoop::Interest::input);
  // The server checks the user later, so that it can give a refused client the reason.
  if (secure_ && checks_user_) require_own_user(stream_->socket());
  return secure_;
}

/// Reads on, and returns whether `incoming_` now holds a whole frame.
bool Connection::read_frame() {
  while (true) {
    if (received_bytes_ < incoming_.size()) {
      const std::size_t count = stream_->read(std::span(incoming_).subspan(received_bytes_));
      if (count == 0) return false;
      received_bytes_ += count;
      continue;
    }
    received_bytes_ = 0;
    has_length_ = !has_length_;
    if (!has_length_) return true;
    const std::size_t length = from_bytes<FrameLength>(incoming_);
    const std::size_t limit = first_frame_ ? kMaxFirstFrameBytes : kMaxFrameBytes;
    require(length <= limit, "a frame has ", length, " B; the limit is ", limit);
    incoming_.resize(length);
  }
}

void Connection::deliver(Frame& frame) {
  const bool opens = side_ == TlsStream::Side::client ? std::holds_alternative<frame::Admit>(frame)
                                                      : std::holds_alternative<frame::Join>(frame);
  if (const auto* refuse = std::get_if<frame::Refuse>(&frame)) {
    fail_now({ErrorCode::peer_lost, "the peer hung up: " + refuse->reason});
  } else if (opens != std::exchange(first_frame_, false)) {
    fail_now(broken_protocol({ErrorCode::invalid_argument, "a connection is opened just once"}));
  } else {
    stream_->lift_input_limit();
    owner_->on_frame(id_, frame);
  }
}

void Connection::fail_later(const Error& error) {
  output_broken_ = true;
  context_.loop->post([weak = weak_from_this(), error] {
    if (const auto alive = weak.lock()) alive->fail_now(error);
  });
}

void Connection::fail_now(const Error& error) {
  if (!stream_) return;
  watch_.reset();
  stream_.reset();
  owner_->on_failure(id_, error);
}

}  // namespace kvferry::detail
