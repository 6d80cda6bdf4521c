#pragma once

#include <condition_variable>
#include <mutex>

#include "kvferry/store.hpp"
#include "store/index.hpp"
#include "store/pool.hpp"

namespace kvferry::detail::store {

using Lock = std::unique_lock<std::mutex>;

/// A store's state, and the one lock that guards it. Nobody holds that during I/O or a copy.
struct Ledger {
  Ledger(std::int64_t page_tokens, std::uint64_t host_bytes, bool tiered)
      : pool(host_bytes), index(page_tokens, host_bytes, tiered) {}

  const Pool pool;
  std::mutex mutex;
  std::condition_variable changed;  ///< A page is no longer busy, or is to be saved.
  Index index;
  StoreStats stats;
};

}  // namespace kvferry::detail::store
