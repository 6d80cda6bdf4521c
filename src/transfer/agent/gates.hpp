#pragma once

#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "runtime/stream_event.hpp"
#include "transfer/protocol/events.hpp"

namespace kvferry::detail {

/// Events that wait for a point in a caller's stream. Those of one transfer keep their order, even
/// across streams, so that later tokens never count as ready before earlier ones.
class Gates {
 public:
  [[nodiscard]] bool empty() const { return waiting_.empty(); }
  [[nodiscard]] bool holds(TransferId id) const { return waiting_.contains(id); }

  void add(TransferId id, StreamEvent stream_event, Event event) {
    waiting_[id].emplace_back(std::move(stream_event), std::move(event));
  }
  void forget(TransferId id) { waiting_.erase(id); }

  /// Appends the events that are due. A stream that has failed cancels its transfer.
  void collect(std::vector<Event>& due) {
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
  std::map<TransferId, std::deque<std::pair<StreamEvent, Event>>> waiting_;
};

}  // namespace kvferry::detail
