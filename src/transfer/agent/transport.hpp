#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "transfer/agent/lane_chooser.hpp"
#include "transport/tcp/acceptor.hpp"

namespace kvferry::detail {

struct OwnAddresses {
  Address listen;
  Address advertised;  ///< Its port is 0 if that is to be the port that the agent binds.
};

/// All of an agent's network: its port, its links and their lanes. A link carries ordered messages
/// both ways, and chunks that the sender announces and the receiver reads or borrows.
///
/// Use a transport from one thread at a time. Its destructor closes every link and ends all
/// operations without callbacks; the arenas may be freed afterwards.
class Transport {
 public:
  using Announcement = ChunkExchange::Incoming;

  /// Gets the callbacks of `poll`. A callback may call the transport.
  class Listener {
   public:
    Listener() = default;
    virtual ~Listener() = default;
    Listener(const Listener&) = delete;
    Listener& operator=(const Listener&) = delete;
    Listener(Listener&&) = delete;
    Listener& operator=(Listener&&) = delete;

    virtual void on_accept(LinkId link, const std::string& peer) = 0;
    /// A connection was turned away before it became a link.
    virtual void on_refusal(const std::string& peer, const std::string& reason) = 0;
    /// The link is gone; there is no need to close it.
    virtual void on_loss(LinkId link, const Error& cause) = 0;
    virtual void on_message(LinkId link, std::string_view message) = 0;
    /// The answer to `choose_lane`.
    virtual void on_lane(const Route& route, LaneChoice choice) = 0;
    /// Must pass the announcement to `read_chunk`, `borrow_chunk` or `release_chunk`.
    virtual void on_chunk(Announcement& announcement) = 0;
    /// Called once for each `send_chunk` and `read_chunk`, even if the link has closed. The
    /// payload's memory is in use until this call. `failure` is empty after success.
    virtual void on_complete(std::uint64_t operation, const std::string& failure) = 0;
  };

  /// `doorbell` rings when another thread has work for `poll`.
  Transport(const AgentOptions& options, const OwnAddresses& own, Arenas& arenas,
            Doorbell& doorbell, Listener& listener);

  /// The address to give to peers.
  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] std::size_t link_count() const { return links_.count(); }
  /// Whether no link is open and no operation is under way.
  [[nodiscard]] bool drained() const { return links_.count() == 0 && chunks_.idle(); }

  /// Returns at once. Messages that are sent before the link is up are queued.
  void connect(LinkId link, const Address& address);
  /// After this call, only completions are reported for the link. With `linger`, messages that were
  /// already sent get a moment to arrive.
  void close(LinkId link, bool linger);
  /// Rejects new connections. The port stays bound for as long as the transport lives.
  void stop_listening() { acceptor_.stop(); }

  /// The transport may hold the message back for batching, until the next `flush` or `poll`.
  void send(LinkId link, std::string_view message) { links_.send(link, frame::Message{message}); }
  void flush() { links_.flush(); }

  void choose_lane(const Route& route) { chooser_.choose(route); }
  void send_chunk(LinkId link, LaneKind lane, ChunkTag tag, const Payload& source,
                  std::uint64_t operation);
  void read_chunk(Announcement& announcement, const Payload& target, std::uint64_t operation);
  /// The chunk's address for code on `reader`, until `release_chunk`. Throws if there is none; the
  /// chunk must then be released too.
  std::byte* borrow_chunk(Announcement& announcement, Device reader) {
    return chunks_.borrow(announcement, reader);
  }
  void release_chunk(Announcement& announcement);

  /// Makes progress without blocking, and returns whether anything happened.
  bool poll();
  /// Becomes readable when there is something to poll.
  [[nodiscard]] int descriptor() const { return loop_.descriptor(); }
  /// Call before sleeping. Returns when `poll` must run again, even if the descriptor stays quiet.
  Time prepare_to_sleep();

 private:
  /// `port` is bound before the lanes start: NIXL listens on ports that the system picks, and could
  /// be given this one.
  Transport(const AgentOptions& options, const OwnAddresses& own, Socket port, Arenas& arenas,
            Doorbell& doorbell, Listener& listener);

  std::string on_join(const std::shared_ptr<Connection>& connection, const frame::Join& join,
                      const std::string& peer);
  void on_frame(LinkId link, Frame& frame);
  void on_receivers_frame(LinkId link, Frame& frame);
  void on_senders_frame(LinkId link, Frame& frame);
  void offer_lane(LinkId link, const frame::LaneRequest& request);
  void send_probe(LinkId link, const frame::ProbeRequest& request);
  Lane::Done completion(LinkId link, std::uint64_t operation);
  void forget(LinkId link);
  void fail_link(LinkId link, const Error& error);

  Listener* listener_;
  // Each member uses only those before it.
  EventLoop loop_;
  TlsContext tls_;
  ConnectionContext context_;
  ProbeBuffers probes_;
  LaneSet lanes_;
  Links links_;
  ChunkExchange chunks_;
  LaneChooser chooser_;
  Acceptor acceptor_;
  Address address_;
};

}  // namespace kvferry::detail
