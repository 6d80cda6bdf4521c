#include "copy/pinned_memory.hpp"

#include <algorithm>

namespace kvferry::detail {

const gpu::PinnedRange* PinnedMemory::range_of(std::uintptr_t address) {
  if (address >= last_.start && address < last_.stop) return &last_;
  auto known = by_stop_.upper_bound(address);
  if (known == by_stop_.end() || known->second.start > address) {
    const std::optional<gpu::PinnedRange> found = gpu::find_pinned_range(address);
    if (!found) return nullptr;
    known = by_stop_.emplace(found->stop, *found).first;
  }
  last_ = known->second;
  return &last_;
}

bool PinnedMemory::covers_in_place(std::uintptr_t start, std::uintptr_t stop) {
  while (start < stop) {
    const gpu::PinnedRange* pinned = range_of(start);
    if (pinned == nullptr || pinned->gpu_offset != 0) return false;
    start = pinned->stop;
  }
  return true;
}

bool PinnedMemory::covers(const CacheData& cache, std::size_t plane, std::size_t layer) {
  const Range bytes = footprint(cache.spec.planes[plane], cache.layouts[plane], layer);
  const std::uintptr_t base = cache.bases[plane][layer];
  return covers_in_place(base + static_cast<std::uintptr_t>(bytes.start),
                         base + static_cast<std::uintptr_t>(bytes.stop));
}

bool PinnedMemory::covers(const SpanData& span) {
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    const std::vector<int>& ids = span.spec(plane).layers;
    for (std::size_t layer = 0; layer < ids.size(); ++layer) {
      if (std::ranges::binary_search(span.planes[plane].layers, ids[layer]) &&
          !covers(*span.cache, plane, layer)) {
        return false;
      }
    }
  }
  return true;
}

std::optional<int> gpu_that_pinned(const SpanData& span) {
  if (span.cache->device.is_gpu() || gpu_count() == 0) return std::nullopt;
  try {
    const std::optional<int> device = gpu::pinned_through(span.cache->bases.front().front());
    if (!device) return std::nullopt;
    const gpu::DeviceScope scope(*device);
    return PinnedMemory().covers(span) ? device : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // A GPU that has failed cannot write the span.
  }
}

SegmentList PinnedMemory::resolve(SegmentList& segments, CopyDirection direction) {
  const auto host = direction == CopyDirection::to_gpu ? &Segment::source : &Segment::destination;
  SegmentList pageable;
  std::size_t kept = 0;
  // When a segment is cut, its remainder is appended to the list and handled by a later iteration.
  for (std::size_t i = 0; i < segments.size(); ++i) {
    Segment segment = segments[i];
    const gpu::PinnedRange* pinned = range_of(segment.*host);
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
    segment.*host += pinned->gpu_offset;
    segments[kept++] = segment;
  }
  segments.resize(kept);
  return pageable;
}

}  // namespace kvferry::detail
