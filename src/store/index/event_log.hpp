// The latest changes in which tiers have which pages, for clients to read at their own pace.
#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "store/index/page.hpp"

namespace kvferry::detail::store {

/// Records nothing until it is first read, so that it costs nothing where nobody listens.
class EventLog {
 public:
  /// Call when `page.tiers` has changed.
  void record(const Page& page, PageTiers before);
  /// Implements `StoreService::events`.
  PageEvents read(std::uint64_t after);

 private:
  struct Entry {
    const InternedModel* model = nullptr;
    std::string key;
    std::uint32_t position = 0;
    PageTiers before;
    PageTiers after;
  };

  bool recording_ = false;
  std::uint64_t last_ = 0;  ///< The sequence number of the newest entry.
  std::deque<Entry> entries_;
};

}  // namespace kvferry::detail::store
