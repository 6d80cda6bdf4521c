// The sender's records of the links that receivers have opened, and of the flows on them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transfer/protocol/link_watchdog.hpp"
#include "transfer/protocol/sender/send_table.hpp"
#include "transfer/protocol/wave.hpp"

namespace kvferry::detail {

/// The sender's side of a flow: one receiver reading one key, from its Ask until it has finished.
struct SendFlow {
  SendEntry* entry = nullptr;
  Time last_progress;
  std::uint32_t running_operations = 0;  ///< Gathers, chunk sends and checksums.

  // The staged path. Chunks may be gathered ahead, so `started` can exceed `granted`.
  std::vector<Wave> waves;    ///< The waves that have chunks left to gather.
  std::uint64_t pulled = 0;   ///< Chunks that the receiver has asked for.
  std::uint64_t granted = 0;  ///< Chunks that the receiver has room for.
  std::uint64_t started = 0;  ///< Chunks whose gather has started.
  std::uint64_t pulled_bytes = 0;
  LaneKind lane = LaneKind::tcp;  ///< Of the latest Pull.
  std::uint64_t held_bytes = 0;   ///< In the flow's arena regions.
  bool queued = false;            ///< The flow is in ChunkSender's queue.

  std::optional<message::Done> done;  ///< The receiver's Done, until it is answered.
  std::uint64_t checked_bytes = 0;    ///< The bytes that the checksum in `done` covers.

  /// Whether the next step is the receiver's. Only then can the flow time out.
  [[nodiscard]] bool waits_for_peer() const {
    return entry->all_ready && started >= granted && running_operations == 0 && !done;
  }
};

struct InboundLink {
  std::string peer;
  LinkWatchdog watchdog;
  TransferId last_asked = 0;
  std::map<TransferId, SendFlow> flows;
  /// The caches that the peer has been sent a Describe of, by id.
  std::map<std::uint64_t, std::weak_ptr<const CacheData>> described;
  /// Chunks that the peer scatters straight from the arena. They can outlast their flows.
  std::uint32_t lent_chunks = 0;

  /// Whether the peer must give signs of life.
  [[nodiscard]] bool busy() const { return !flows.empty() || lent_chunks > 0; }
};

using InboundLinks = std::map<LinkId, InboundLink>;

/// Null once the flow has ended.
inline SendFlow* find_flow(InboundLinks& links, FlowId id) {
  InboundLink* link = find_in(links, id.link);
  return link == nullptr ? nullptr : find_in(link->flows, id.transfer);
}

}  // namespace kvferry::detail
