// Lists of contiguous copies between raw addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvferry::detail {

/// Bytes that are contiguous on both sides.
struct Segment {
  std::uint64_t source = 0;
  std::uint64_t destination = 0;
  std::uint64_t bytes = 0;
};

/// The number of segments that justifies a separate thread.
constexpr std::size_t kSliceSegments = 1U << 15U;

using SegmentList = std::vector<Segment>;

/// Appends `next`. With `may_merge`, extends the last segment instead if `next` continues it on
/// both sides.
inline void append(SegmentList& list, const Segment& next, bool may_merge) {
  if (may_merge && !list.empty()) {
    Segment& last = list.back();
    if (last.source + last.bytes == next.source &&
        last.destination + last.bytes == next.destination) {
      last.bytes += next.bytes;
      return;
    }
  }
  list.push_back(next);
}

}  // namespace kvferry::detail
