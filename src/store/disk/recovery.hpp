// Rebuilds the index at start-up from the records that earlier runs left on disk.
#pragma once

#include "store/disk/disk_records.hpp"
#include "store/index/locked_state.hpp"

namespace kvferry::detail::store {

/// Indexes each valid record, and erases the corrupt ones and the oldest that exceed the capacity.
/// Throws, and erases no record, if one page alone exceeds the capacity. May unlock.
void recover_index(StateLock& lock, DiskRecords& records);

}  // namespace kvferry::detail::store
