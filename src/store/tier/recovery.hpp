// Rebuilds the index at start-up from the records that earlier runs left in the tier.
#pragma once

#include "store/index/locked_state.hpp"
#include "store/tier/tier_records.hpp"

namespace kvferry::detail::store {

/// Indexes each valid record, and erases the corrupt ones and the oldest that exceed the capacity.
/// Throws, and erases no record, if one page alone exceeds the capacity. May unlock.
void recover_index(StateLock& lock, TierRecords& records);

}  // namespace kvferry::detail::store
