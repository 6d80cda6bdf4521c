#pragma once

#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "runtime/stream_event.hpp"
#include "transfer/protocol/events.hpp"

namespace kvferry::detail {

/// Holds protocol events back until a caller's stream has reached a recorded point. The events of
/// one transfer keep their order, even across streams, so that later tokens never count as ready
/// before earlier ones.
class StreamGates {
 public:
  [[nodiscard]] bool empty() const { return waiting_.empty(); }
  [[nodiscard]] bool holds(TransferId id) const { return waiting_.contains(id); }

  void add(TransferId id, StreamEvent stream_event, ProtocolEvent event) {
    waiting_[id].emplace_back(std::move(stream_event), std::move(event));
  }
  void forget(TransferId id) { waiting_.erase(id); }

  /// Appends the events whose point has been reached. A failed stream yields a Cancel of its
  /// transfer.
  void collect(std::vector<ProtocolEvent>& due) {
    for (auto entry = waiting_.begin(); entry != waiting_.end();) {
      auto& [id, queue] = *entry;
      try {
        for (; !queue.empty() && queue.front().first.reached(); queue.pop_front())
          due.push_back(std::move(queue.front().second));
      } catch (const Error& error) {
        due.emplace_back(event::Cancel{.id = id, .cause = error});
        queue.clear();
      }
      entry = queue.empty() ? waiting_.erase(entry) : std::next(entry);
    }
  }

 private:
  std::map<TransferId, std::deque<std::pair<StreamEvent, ProtocolEvent>>> waiting_;
};

}  // namespace kvferry::detail
