// Who gets the next region of an arena.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory_resource>
#include <span>

#include "staging/credits.hpp"
#include "transfer/messages.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {

/// One transfer on one link.
struct FlowId {
  LinkId link = 0;
  TransferId transfer = 0;

  bool operator==(const FlowId&) const = default;
};

/// What came of a flow's turn.
enum class Turn : std::uint8_t {
  no_room,     ///< It keeps its turn, and nobody passes it: so a large chunk is not starved.
  over_share,  ///< Its link keeps its place, and the others go on.
  more,        ///< It wants further regions.
  nearly,      ///< Likewise, but for no more bytes than the largest chunk has.
  finished,
};

/// Links take turns, and so do a link's flows. Those that are nearly through get every other turn
/// of their link, so that a small request does not wait for all the large ones. Allocates nothing
/// once warm.
class Rota {
 public:
  /// `wish` is `more` or `nearly`.
  void push(FlowId flow, Turn wish) {
    auto line = std::ranges::find(lines_, flow.link, &Line::link);
    if (line == lines_.end()) line = lines_.emplace(line, flow.link, &memory_);
    line->queue(wish).push_back(flow.transfer);
  }

  /// Calls `Turn serve(FlowId)` for as long as anyone can be served. That must not call `push`.
  /// Returns whether nobody was left waiting for room.
  template <typename Serve>
  bool run(const Serve& serve) {
    for (auto line = lines_.begin(); line != lines_.end();) {
      if (line->queue(line->next).empty()) line->alternate();
      Queue& queue = line->queue(line->next);
      const TransferId transfer = queue.front();
      const Turn turn = serve(FlowId{.link = line->link, .transfer = transfer});
      if (turn == Turn::no_room) return false;
      if (turn == Turn::over_share) {
        ++line;
        continue;
      }
      queue.pop_front();
      line->alternate();
      if (turn != Turn::finished) line->queue(turn).push_back(transfer);
      if (line->large.empty() && line->small.empty()) {
        lines_.erase(line);
      } else {
        lines_.splice(lines_.end(), lines_, line);
      }
      line = lines_.begin();
    }
    return true;
  }

 private:
  using Queue = std::pmr::list<TransferId>;

  struct Line {
    Line(LinkId id, std::pmr::memory_resource* memory) : link(id), large(memory), small(memory) {}

    Queue& queue(Turn wish) { return wish == Turn::nearly ? small : large; }
    void alternate() { next = next == Turn::nearly ? Turn::more : Turn::nearly; }

    LinkId link;
    Queue large;
    Queue small;
    Turn next = Turn::nearly;
  };

  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::list<Line> lines_{&memory_};
};

/// A peer that has stopped keeps its regions until the timeout. So a link gets one more only if it
/// holds no more than twice what would then be left, of the slots and of the arena.
template <typename Slot, std::size_t Count, typename Held>
bool over_share(std::span<const Slot, Count> slots, const Held& held_by_link, const Region& wanted,
                std::uint64_t free_bytes) {
  std::uint64_t held = 0;
  std::uint64_t held_bytes = 0;
  std::uint64_t free = 0;
  for (const Slot& slot : slots) {
    if (slot.stage == Slot::Stage::free) {
      ++free;
    } else if (held_by_link(slot)) {
      ++held;
      if (slot.region.memory == wanted.memory) held_bytes += std::bit_ceil(slot.region.bytes);
    }
  }
  return (held > 0 && held + 2 > 2 * free) ||
         (held_bytes > 0 && held_bytes + 2 * std::bit_ceil(wanted.bytes) > 2 * free_bytes);
}

}  // namespace kvferry::detail
