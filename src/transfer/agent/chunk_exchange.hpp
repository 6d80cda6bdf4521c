#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>

#include "transfer/agent/lane_set.hpp"
#include "transport/tcp/links.hpp"

namespace kvferry::detail {

/// Announces, reads and releases chunks in the same way on every lane. Each `Done` is called
/// exactly once, from the EventLoop, even if the link has closed. The payload is in use until then.
class ChunkExchange {
 public:
  /// A chunk that a peer has announced. Pass it to `read`, `borrow` or `release` before the next
  /// one arrives. A borrowed chunk must be released later.
  struct Incoming {
    LinkId link = 0;
    frame::Chunk chunk;
    std::shared_ptr<std::byte> borrowed{};
  };

  ChunkExchange(EventLoop& loop, Links& links, LaneSet& lanes)
      : loop_(&loop), links_(&links), lanes_(&lanes) {}

  void send(LinkId link, LaneKind lane, ChunkTag tag, const Payload& source, Lane::Done done);
  void on_release(LinkId link, const frame::Release& release);

  Incoming& on_chunk(LinkId link, frame::Chunk chunk);
  void read(Incoming& incoming, const Payload& target, Lane::Done done);
  /// The address of a chunk in shared memory, for code on `reader`. Throws if there is none.
  std::byte* borrow(Incoming& incoming, Device reader);
  /// Throws if the chunk cannot be skipped, after which the link's lane is of no further use.
  void release(Incoming& incoming);

  /// Ends the operations that wait for the link's peer. Call it after the lanes have dropped the
  /// link.
  void remove_link(LinkId link);
  [[nodiscard]] bool idle() const { return open_operations_ == 0; }

 private:
  struct Outgoing {
    LinkId link = 0;
    Lane::Done done;
  };

  Lane::Done track_operation(Lane::Done done);
  void post(Lane::Done done, std::string failure);
  Incoming take(Incoming& incoming);

  EventLoop* loop_;
  Links* links_;
  LaneSet* lanes_;
  std::uint64_t last_ticket_ = 0;
  std::map<std::uint64_t, Outgoing> outgoing_;  ///< By ticket: the chunks that wait for a Release.
  std::unordered_map<Incoming*, std::unique_ptr<Incoming>> incoming_;
  std::uint64_t open_operations_ = 0;
};

}  // namespace kvferry::detail
