#include "copy/pinned_memory.hpp"

#include <algorithm>

namespace kvferry::detail {

const gpu::Pinned* PinnedMemory::around(std::uintptr_t address) {
  if (address >= last_.start && address < last_.stop) return &last_;
  auto known = by_stop_.upper_bound(address);
  if (known == by_stop_.end() || known->second.start > address) {
    const std::optional<gpu::Pinned> found = gpu::pinned_around(address);
    if (!found) return nullptr;
    known = by_stop_.emplace(found->stop, *found).first;
  }
  last_ = known->second;
  return &last_;
}

bool PinnedMemory::covers_in_place(std::uintptr_t start, std::uintptr_t stop) {
  while (start < stop) {
    const gpu::Pinned* pinned = around(start);
    if (pinned == nullptr || pinned->shift != 0) return false;
    start = pinned->stop;
  }
  return true;
}

SegmentList PinnedMemory::resolve(SegmentList& segments, Direction direction) {
  const auto host = direction == Direction::to_gpu ? &Segment::source : &Segment::destination;
  SegmentList pageable;
  std::size_t kept = 0;
  // The rest of a segment that is cut joins the end of the list, and has its turn there.
  for (std::size_t i = 0; i < segments.size(); ++i) {
    Segment segment = segments[i];
    const gpu::Pinned* pinned = around(segment.*host);
    if (pinned == nullptr) {
      pageable.push_back(segment);
      continue;
    }
    if (const std::uint64_t room = pinned->stop - segment.*host; room < segment.bytes) {
      segments.push_back({.source = segment.source + room,
                          .destination = segment.destination + room,
                          .bytes = segment.bytes - room});
      segment.bytes = room;
    }
    segment.*host += pinned->shift;
    segments[kept++] = segment;
  }
  segments.resize(kept);
  return pageable;
}

}  // namespace kvferry::detail
