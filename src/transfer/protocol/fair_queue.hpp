// The order in which flows get arena regions and kernel slots.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <memory_resource>
#include <utility>

#include "transfer/protocol/messages.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {

/// Names a flow: the part of a transfer that passes between one sender and one receiver.
struct FlowId {
  LinkId link = 0;
  TransferId transfer = 0;

  bool operator==(const FlowId&) const = default;
};

/// Why a flow could not be served.
enum class BlockedBy : std::uint8_t {
  none,
  no_room,        ///< The queue stops at this flow, so that a large chunk is not starved.
  exceeds_quota,  ///< The flow's link keeps its place, and other links are served.
};

/// The outcome of serving a flow once.
struct TurnResult {
  BlockedBy blocked_by = BlockedBy::none;
  /// If not blocked: the size with which the flow queues again, or 0 to leave the queue.
  std::uint64_t requeue_bytes = 0;
};

/// Serves links round-robin, and each link's flows round-robin. Every other turn of a link goes to
/// its smallest flow instead, so that a small request does not wait for all the large ones.
///
/// Flows are ranked by total size. By remaining bytes, nearly finished large flows would overtake
/// small ones. The queue allocates nothing once warm.
class FairQueue {
 public:
  /// The flow must not be queued already.
  void push(FlowId flow, std::uint64_t bytes) {
    auto queue = std::ranges::find(links_, flow.link, &LinkQueue::link);
    if (queue == links_.end()) queue = links_.emplace(queue, flow.link, &memory_);
    queue->push({bytes, flow.transfer});
  }

  [[nodiscard]] bool holds(LinkId link) const {
    return std::ranges::find(links_, link, &LinkQueue::link) != links_.end();
  }

  /// Calls `TurnResult serve(FlowId)` for as long as any flow can be served. `serve` must not call
  /// `push`. Returns false if a flow was left waiting for room.
  template <typename Serve>
  bool run(const Serve& serve) {
    for (auto queue = links_.begin(); queue != links_.end();) {
      const QueuedFlow next =
          queue->smallest_next ? queue->by_size.begin()->first : queue->round_robin.front();
      const TurnResult turn = serve(FlowId{.link = queue->link, .transfer = next.second});
      if (turn.blocked_by == BlockedBy::no_room) return false;
      if (turn.blocked_by == BlockedBy::exceeds_quota) {
        ++queue;
        continue;
      }
      queue->round_robin.erase(queue->by_size.extract(next).mapped());
      queue->smallest_next = !queue->smallest_next;
      if (turn.requeue_bytes > 0) queue->push({turn.requeue_bytes, next.second});
      if (queue->round_robin.empty()) {
        links_.erase(queue);
      } else {
        links_.splice(links_.end(), links_, queue);
      }
      queue = links_.begin();
    }
    return true;
  }

 private:
  using QueuedFlow = std::pair<std::uint64_t, TransferId>;  ///< A flow's size, then its id.

  struct LinkQueue {
    LinkQueue(LinkId id, std::pmr::memory_resource* memory)
        : link(id), round_robin(memory), by_size(memory) {}

    void push(QueuedFlow flow) {
      by_size.emplace(flow, round_robin.insert(round_robin.end(), flow));
    }

    LinkId link;
    std::pmr::list<QueuedFlow> round_robin;
    std::pmr::map<QueuedFlow, std::pmr::list<QueuedFlow>::iterator> by_size;
    bool smallest_next = true;
  };

  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::list<LinkQueue> links_{&memory_};
};

}  // namespace kvferry::detail
