#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/buffer.hpp"
#include "runtime/clock.hpp"
#include "staging/credits.hpp"
#include "transport/address.hpp"
#include "transport/frames.hpp"

namespace kvferry::detail {

/// The source or the target of a chunk: a part of a buffer that outlives the lane.
struct Payload {
  const Buffer* buffer = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  [[nodiscard]] std::byte* data() const { return buffer->data() + offset; }
};

/// One way of carrying chunks, for all the links of an agent. The sender offers the lane and
/// announces chunks; the receiver connects and reads them. What one side's call returns reaches the
/// other side's call in a frame.
///
/// A lane belongs to the agent's thread. A call that takes a `Done` either throws at once, or has
/// the agent's EventLoop call `Done` exactly once, later. The lane's destructor ends all
/// operations, whose memory may be freed afterwards.
class Lane {
 public:
  /// `failure` is empty after success.
  using Done = std::function<void(const std::string& failure)>;

  /// What the sender has answered to a LaneRequest.
  struct Offered {
    Route route;
    Address peer;
    std::string_view details;
    bool dry_run = false;
  };

  Lane() = default;
  virtual ~Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  Lane(Lane&&) = delete;
  Lane& operator=(Lane&&) = delete;

  /// A lane that needs registered memory also registers a payload's buffer on first use.
  virtual void register_memory(const Buffer& /*buffer*/, Role /*role*/) {}

  /// Prepares to send chunks, and returns the details for `connect`.
  virtual std::string offer(LinkId link, const frame::LaneRequest& request) = 0;
  /// Returns the location of a chunk. A lane that pushes its chunks calls `pushed` once it has read
  /// the payload; on any other lane the receiver's Release says so.
  virtual std::string send(LinkId link, const Payload& source, const Done& pushed) = 0;

  /// May be called again for a link, while its chunks are under way.
  virtual void connect(const Offered& offered, const Done& done) = 0;
  /// Unless the lane lends it, each announced chunk must be passed to `read` or `skip`, in the
  /// order of the announcements.
  virtual void read(LinkId link, const frame::Chunk& chunk, const Payload& target,
                    const Done& done) = 0;
  virtual void skip(LinkId /*link*/, const frame::Chunk& /*chunk*/) {}

  /// Disconnects. The link's operations end soon afterwards, whatever the peer does.
  virtual void remove_link(LinkId link) = 0;

  /// Makes progress that the EventLoop cannot drive, and returns whether there was any.
  virtual bool poll() { return false; }
  /// Call before sleeping on the EventLoop. Returns when `poll` must run again at the latest.
  virtual Time prepare_to_sleep() { return kNever; }
};

/// Whether the sender writes chunks to the receiver, which then need not release them.
constexpr bool pushes_chunks(LaneKind lane) { return lane == LaneKind::tcp; }

}  // namespace kvferry::detail
