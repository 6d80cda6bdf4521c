#include "copy/buffer_map.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "copy/strip.hpp"
#include "layout/limits.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "runtime/require.hpp"

namespace kvferry {
namespace detail {
namespace {

/// The size of an array without gaps, whose axes may be in any order. Throws for any other array.
std::uint64_t dense_bytes(const Array& array, std::size_t index) {
  require_within(array.dtype.bytes, 1, kMaxRowBytes, "the item size of buffer ", index);
  require(array.strides.empty() || array.strides.size() == array.shape.size(), "buffer ", index,
          " has ", array.shape.size(), " axes and ", array.strides.size(), " strides");
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    if (array.shape[axis] == 0) return 0;
    if (array.shape[axis] == 1) continue;
    axes.emplace_back(array.strides.empty() ? 0 : array.strides[axis], array.shape[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t items = 1;
  for (const auto& [stride, extent] : axes) {
    require(array.strides.empty() || stride == items, "buffer ", index,
            " has gaps or runs backwards; pass the whole array that it is a view of");
    require_within(extent, 1, kMaxBytes / array.dtype.bytes / items, "an extent of buffer ", index);
    items *= extent;
  }
  return static_cast<std::uint64_t>(items * array.dtype.bytes);
}

}  // namespace

BufferMap::BufferMap(const std::vector<Array>& arrays) {
  std::vector<Entry> all;
  for (const Array& array : arrays) {
    const std::uint64_t bytes = dense_bytes(array, all.size());
    const auto start = reinterpret_cast<std::uintptr_t>(array.data);
    require(bytes == 0 || (start != 0 && start <= Strip::kAddressMask - bytes), "buffer ",
            all.size(), " has no valid address");
    all.push_back({.start = start,
                   .stop = start + bytes,
                   .device = array.device,
                   .read_only = array.read_only});
    if (!first_gpu_.is_gpu()) first_gpu_ = array.device;
    if (array.owner) owners_.push_back(array.owner);
  }
  std::erase_if(all, [](const Entry& entry) { return entry.start == entry.stop; });
  std::ranges::sort(all, {}, &Entry::start);
  for (const Entry& entry : all) {
    if (entries_.empty() || entries_.back().stop <= entry.start) {
      entries_.push_back(entry);
      continue;
    }
    Entry& last = entries_.back();
    require(last.device == entry.device && last.read_only == entry.read_only,
            "two buffers overlap, but differ in their device or in being read-only");
    last.stop = std::max(last.stop, entry.stop);
  }
}

const BufferMap::Entry* BufferMap::find(std::uint64_t address, std::uint64_t bytes,
                                        std::size_t segment, const char* side) const {
  const auto found = std::ranges::upper_bound(entries_, address, {}, &Entry::stop);
  require(found != entries_.end() && found->start <= address, "the ", side, " of segment ", segment,
          ", 0x", std::hex, address, ", is in none of the buffers");
  require(static_cast<std::int64_t>(bytes) >= 0, "segment ", segment, " has ",
          static_cast<std::int64_t>(bytes), " B; expected 0 or more");
  require(bytes <= found->stop - address, "segment ", segment, " has ", bytes,
          " B, but the buffer of its ", side, " ends after ", found->stop - address, " B");
  return &*found;
}

/// Appends segments to `group`, from `first` on, while they stay within the buffers `from` and
/// `to`. Returns the index of the first segment not taken. A batch can have a million segments, so
/// the loop keeps its state in registers.
std::size_t BufferMap::take_run(const Segments& segments, std::size_t first, Entry from, Entry to,
                                SegmentGroup& group) {
  const auto [sources, destinations, sizes] = segments;
  std::uint64_t source = sources[first];
  std::uint64_t destination = destinations[first];
  std::uint64_t merged = 0;
  std::uint64_t total = 0;
  const auto emit = [&] {
    Segment& segment = group.segments.emplace_back();
    segment.source = source;
    segment.destination = destination;
    segment.bytes = merged;
    total += merged;
  };
  std::size_t i = first;
  for (; i < sizes.size(); ++i) {
    const std::uint64_t next_source = sources[i];
    const std::uint64_t next_destination = destinations[i];
    const std::uint64_t bytes = sizes[i];
    if (bytes == 0) continue;
    if (!from.holds(next_source, bytes) || !to.holds(next_destination, bytes)) break;
    if (next_source < next_destination + bytes && next_destination < next_source + bytes) {
      fail(ErrorCode::invalid_argument, "the source and the destination of segment ", i,
           " overlap");
    }
    if (next_source != source + merged || next_destination != destination + merged) {
      emit();
      source = next_source;
      destination = next_destination;
      merged = 0;
    }
    merged += bytes;
  }
  emit();
  group.bytes += total;
  return i;
}

/// Groups the segments from `first` to the end of `segments.sizes`.
std::vector<SegmentGroup> BufferMap::group_slice(const Segments& segments, std::size_t first,
                                                 SegmentList spare) const {
  spare.clear();
  spare.reserve(segments.sizes.size() - first);
  std::vector<SegmentGroup> all;
  for (std::size_t i = first; i < segments.sizes.size();) {
    if (segments.sizes[i] == 0) {
      ++i;
      continue;
    }
    const Entry& from = *find(segments.sources[i], segments.sizes[i], i, "source");
    const Entry& to = *find(segments.destinations[i], segments.sizes[i], i, "destination");
    require(!to.read_only, "the destination of segment ", i, " is read-only");
    auto group = std::ranges::find_if(all, [&](const SegmentGroup& each) {
      return each.from == from.device && each.to == to.device;
    });
    if (group == all.end()) {
      group = all.insert(
          group, {.from = from.device, .to = to.device, .segments = std::exchange(spare, {})});
    }
    const Entry& host = from.device.is_gpu() ? to : from;
    group->host_start = std::min(group->host_start, host.start);
    group->host_stop = std::max(group->host_stop, host.stop);
    i = take_run(segments, i, from, to, *group);
  }
  return all;
}

std::vector<SegmentGroup> BufferMap::group_by_device(const Segments& segments,
                                                     std::vector<SegmentGroup> spare) const {
  const std::size_t count = segments.sizes.size();
  require(segments.sources.size() == count && segments.destinations.size() == count, "there are ",
          segments.sources.size(), " sources, ", segments.destinations.size(), " destinations and ",
          count, " sizes; expected as many of each");
  std::vector<std::vector<SegmentGroup>> slices((count + kSliceSegments - 1) / kSliceSegments);
  spare.resize(slices.size());
  for_each_task(slices.size(), [&](std::size_t slice) {
    Segments prefix = segments;
    prefix.sizes = prefix.sizes.first(std::min(count, (slice + 1) * kSliceSegments));
    slices[slice] = group_slice(prefix, slice * kSliceSegments, std::move(spare[slice].segments));
  });
  std::vector<SegmentGroup> all;
  for (std::vector<SegmentGroup>& slice : slices) std::ranges::move(slice, std::back_inserter(all));
  return all;
}

}  // namespace detail

Buffers::Buffers(const std::vector<Array>& arrays)
    : map_(std::make_shared<const detail::BufferMap>(arrays)) {}

}  // namespace kvferry
