#include "store/index/event_log.hpp"

#include <algorithm>

#include "store/schema/limits.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

void EventLog::record(const Page& page, PageTiers before) {
  if (!recording_) return;
  if (entries_.size() == kMaxEventsKept) entries_.pop_front();
  entries_.push_back({.model = page.model,
                      .key = page.key,
                      .position = page.position,
                      .before = before,
                      .after = page.tiers});
  ++last_;
}

PageEvents EventLog::read(std::uint64_t after) {
  recording_ = true;
  if (after == kLatestEvent) return {.last = last_};
  require(after <= last_, "after is ", after, ", but the store's last event is ", last_,
          "; a number from before a restart is not valid");
  const std::uint64_t forgotten = last_ - entries_.size();
  PageEvents found{.last = std::max(after, forgotten)};
  found.lost = found.last - after;
  while (found.last < last_ && found.events.size() < kMaxEventsInACall) {
    const Entry& entry = entries_[found.last++ - forgotten];
    found.events.push_back({.sequence = found.last,
                            .model = entry.model->name,
                            .key = entry.key,
                            .position = entry.position,
                            .before = entry.before,
                            .after = entry.after});
  }
  return found;
}

}  // namespace kvferry::detail::store
