#include "copy/buffer_map.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "copy/strip.hpp"
#include "layout/limits.hpp"
#include "runtime/require.hpp"

namespace kvferry {
namespace detail {
namespace {

/// Its axes may be in any order.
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
                                        std::size_t segment, const char* end) const {
  const auto found = std::ranges::upper_bound(entries_, address, {}, &Entry::stop);
  require(found != entries_.end() && found->start <= address, "the ", end, " of segment ", segment,
          ", 0x", std::hex, address, ", is in none of the buffers");
  require(bytes <= found->stop - address, "segment ", segment, " has ",
          static_cast<std::int64_t>(bytes), " B, but the buffer of its ", end, " ends after ",
          found->stop - address, " B");
  return &*found;
}

std::vector<Traffic> BufferMap::sort(const Segments& segments) const {
  const std::size_t count = segments.sizes.size();
  require(segments.sources.size() == count && segments.destinations.size() == count, "there are ",
          segments.sources.size(), " sources, ", segments.destinations.size(), " destinations and ",
          count, " sizes; expected as many of each");
  std::vector<Traffic> all;
  const Entry nowhere;
  const Entry* from = &nowhere;
  const Entry* to = &nowhere;
  Traffic* traffic = nullptr;
  for (std::size_t i = 0; i < count; ++i) {
    const Segment next{.source = segments.sources[i],
                       .destination = segments.destinations[i],
                       .bytes = segments.sizes[i]};
    if (next.bytes == 0) continue;
    const bool same = traffic != nullptr && from->holds(next.source, next.bytes) &&
                      to->holds(next.destination, next.bytes);
    if (!same) {
      from = find(next.source, next.bytes, i, "source");
      to = find(next.destination, next.bytes, i, "destination");
      require(!to->read_only, "the destination of segment ", i, " is read-only");
      const auto known = std::ranges::find_if(all, [&](const Traffic& each) {
        return each.from == from->device && each.to == to->device;
      });
      traffic = known != all.end()
                    ? &*known
                    : &all.emplace_back(Traffic{.from = from->device, .to = to->device});
      if (all.size() == 1) traffic->segments.reserve(count);
    }
    require(from != to || next.source + next.bytes <= next.destination ||
                next.destination + next.bytes <= next.source,
            "the source and the destination of segment ", i, " overlap");
    append(traffic->segments, next, same);
    traffic->bytes += next.bytes;
  }
  return all;
}

}  // namespace detail

Buffers::Buffers(const std::vector<Array>& arrays)
    : map_(std::make_shared<const detail::BufferMap>(arrays)) {}

}  // namespace kvferry
