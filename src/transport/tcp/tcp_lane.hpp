#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "transport/lane.hpp"
#include "transport/tcp/connection.hpp"
#include "transport/tcp/tcp_lane_thread.hpp"

namespace kvferry::detail {

/// The details of the TCP lane's offer.
struct TcpOffer {
  std::string token;  ///< Random; a stream's Join names its link by it.
  std::uint32_t max_streams = 0;
};

/// A chunk is cut into slices, which follow each other on consecutive streams, wrapping around. The
/// streams carry nothing but the slices' bytes, in the order of the announcements.
struct TcpLocation {
  std::uint32_t first_stream = 0;
  std::uint64_t slice_bytes = 0;
};

auto fields(MaybeConst<TcpOffer> auto& x) { return std::tie(x.token, x.max_streams); }
auto fields(MaybeConst<TcpLocation> auto& x) { return std::tie(x.first_stream, x.slice_bytes); }

/// Carries chunks on several TLS connections at once, since one core cannot encrypt and send as
/// fast as a network runs. The receiver opens these streams to the sender's port. All links share a
/// few threads, and a link has at most one stream on each.
class TcpLane final : public Lane, Connection::Owner {
 public:
  explicit TcpLane(const ConnectionContext& context) : context_(context) {}

  std::string offer(LinkId link, const frame::LaneRequest& request) override;
  /// Takes over a connection whose Join has a token, or throws.
  void attach(Connection& connection, const frame::Join& join);
  std::string send(LinkId link, const Payload& source, const Done& pushed) override;

  void connect(const Offered& offered, const Done& done) override;
  void read(LinkId link, const frame::Chunk& chunk, const Payload& target,
            const Done& done) override;
  void skip(LinkId link, const frame::Chunk& chunk) override;

  void remove_link(LinkId link) override;

 private:
  struct LinkStreams {
    std::string token{};  ///< On the sender.
    std::size_t first_thread = 0;
    std::vector<bool> attached{};  ///< One for each stream.
    std::uint32_t next_stream = 0;
    Done connected{};  ///< On the receiver, until all streams are attached.
    EventLoop::Subscription deadline{};

    [[nodiscard]] bool complete() const;
  };

  struct Dialing {
    LinkId link = 0;
    std::uint32_t index = 0;
    std::shared_ptr<Connection> connection;
  };

  std::uint32_t streams_for_new_link();
  LinkStreams& add_link(LinkId link);
  LinkStreams& complete_link(LinkId link);
  TcpLaneThread& thread_of(const LinkStreams& streams, std::size_t index);
  void attach_stream(LinkId link, std::uint32_t index, Connection& connection);
  void queue_slices(LinkId link, TcpLocation location, std::byte* data, std::uint64_t bytes,
                    const Done& done);
  void end_connect(LinkId link, const std::string& failure);
  void on_frame(std::uint64_t id, Frame& frame) override;
  void on_failure(std::uint64_t id, const Error& error) override;

  ConnectionContext context_;
  std::vector<std::unique_ptr<TcpLaneThread>> threads_;  ///< Started on first use.
  std::size_t next_thread_ = 0;
  std::map<LinkId, LinkStreams> links_;
  std::map<std::uint64_t, Dialing> dialing_;
  std::uint64_t last_dial_ = 0;
};

}  // namespace kvferry::detail
