// Who gets the next region of an arena, or the next kernel.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory_resource>
#include <span>
#include <utility>

#include "staging/credits.hpp"
#include "transfer/protocol/messages.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {

/// One transfer on one link.
struct FlowId {
  LinkId link = 0;
  TransferId transfer = 0;

  bool operator==(const FlowId&) const = default;
};

/// What came of a flow's turn.
struct Turn {
  enum class Hitch : std::uint8_t {
    none,
    no_room,     ///< It keeps its turn, and nobody passes it: so a large chunk is not starved.
    over_share,  ///< Its link keeps its place, and the others go on.
  };
  Hitch hitch = Hitch::none;
  std::uint64_t bytes = 0;  ///< Without a hitch: the size that the flow queues again with, or 0.
};

/// Links take turns, and so do a link's flows. Every other turn of a link goes to its smallest
/// flow, so that a small request does not wait for all the large ones. What is left of a flow does
/// not count, or their last chunks would all pass it. Allocates nothing once warm.
class Rota {
 public:
  /// The flow must not be queued already.
  void push(FlowId flow, std::uint64_t bytes) {
    auto line = std::ranges::find(lines_, flow.link, &Line::link);
    if (line == lines_.end()) line = lines_.emplace(line, flow.link, &memory_);
    line->push({bytes, flow.transfer});
  }

  [[nodiscard]] bool holds(LinkId link) const {
    return std::ranges::find(lines_, link, &Line::link) != lines_.end();
  }

  /// Calls `Turn serve(FlowId)` for as long as anyone can be served. That must not call `push`.
  /// Returns whether nobody was left waiting for room.
  template <typename Serve>
  bool run(const Serve& serve) {
    for (auto line = lines_.begin(); line != lines_.end();) {
      const Waiting next = line->shortest_next ? line->by_size.begin()->first : line->round.front();
      const Turn turn = serve(FlowId{.link = line->link, .transfer = next.second});
      if (turn.hitch == Turn::Hitch::no_room) return false;
      if (turn.hitch == Turn::Hitch::over_share) {
        ++line;
        continue;
      }
      line->round.erase(line->by_size.extract(next).mapped());
      line->shortest_next = !line->shortest_next;
      if (turn.bytes > 0) line->push({turn.bytes, next.second});
      if (line->round.empty()) {
        lines_.erase(line);
      } else {
        lines_.splice(lines_.end(), lines_, line);
      }
      line = lines_.begin();
    }
    return true;
  }

 private:
  using Waiting = std::pair<std::uint64_t, TransferId>;  ///< With its size first.

  struct Line {
    Line(LinkId id, std::pmr::memory_resource* memory) : link(id), round(memory), by_size(memory) {}

    void push(Waiting waiting) { by_size.emplace(waiting, round.insert(round.end(), waiting)); }

    LinkId link;
    std::pmr::list<Waiting> round;
    std::pmr::map<Waiting, std::pmr::list<Waiting>::iterator> by_size;
    bool shortest_next = true;
  };

  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::list<Line> lines_{&memory_};
};

/// The first of `slots` that is free, or null.
template <typename Slot, std::size_t Count>
Slot* first_free(std::span<Slot, Count> slots) {
  const auto found = std::ranges::find(slots, Slot::Stage::free, &Slot::stage);
  return found == slots.end() ? nullptr : &*found;
}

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
