#include "copy/segment_methods.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "copy/launch.hpp"
#include "copy/upload.hpp"
#include "copy/zone.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kZones = 256;

using ZoneCounts = std::array<std::uint64_t, kZones>;

/// Calls `visit(segment, counter)` for each segment, with the counter for its list and zone.
template <typename Visit>
void for_each_segment(const SegmentLists& segments, std::vector<ZoneCounts>& counts,
                      const Visit& visit) {
  const auto run = [&](std::size_t index) {
    const auto [list, to_host] = segments.lists[index];
    ZoneCounts& zones = counts[index];
    for (const Segment segment : list) {
      visit(segment,
            zones[((to_host ? segment.destination : segment.source) / kZoneBytes) % kZones]);
    }
  };
  if (segments.count > kSliceSegments) {
    for_each_task(counts.size(), run);
  } else {
    for (std::size_t index = 0; index < counts.size(); ++index) run(index);
  }
}

}  // namespace

unsigned sms_for(std::uint64_t bytes, int max_sms, int gpu) {
  const auto usable = static_cast<std::uint64_t>(std::min(max_sms, gpu::properties(gpu).sm_count));
  return static_cast<unsigned>(std::min(usable, bytes / gpu::kSmTileBytes + 1));
}

void enqueue_kernel(const SegmentLists& segments, unsigned blocks, int gpu, Stream stream) {
  std::vector<ZoneCounts> counts(segments.lists.size());
  for_each_segment(segments, counts, [](Segment segment, std::uint64_t& strips) {
    strips += (segment.bytes + Strip::kMaxStripBytes - 1) / Strip::kMaxStripBytes;
  });
  std::uint64_t count = 0;
  for (std::size_t zone = 0; zone < kZones; ++zone) {
    for (ZoneCounts& zones : counts) count += std::exchange(zones[zone], count);
  }
  require_within(static_cast<std::int64_t>(count), 1, std::numeric_limits<std::int32_t>::max(),
                 "the number of 8 KiB strips in the batch");
  const auto fill = [&](std::byte* image) {
    for_each_segment(segments, counts, [image](Segment segment, std::uint64_t& next) {
      for (std::uint64_t at = 0; at < segment.bytes; at += Strip::kMaxStripBytes) {
        reinterpret_cast<Strip*>(image)[next++] =
            Strip::of(segment.source + at, segment.destination + at,
                      std::min<std::uint64_t>(Strip::kMaxStripBytes, segment.bytes - at));
      }
    });
  };
  const Upload upload(count * sizeof(Strip), fill, ContextPool::shared(), gpu, stream);
  const std::uint64_t bundle =
      std::min<std::uint64_t>(32, Strip::kMaxStripBytes * count / segments.bytes);
  gpu::launch_strips({.strips = reinterpret_cast<const Strip*>(upload.image()),
                      .count = static_cast<std::uint32_t>(count),
                      .bundle = static_cast<std::uint32_t>(bundle)},
                     blocks, stream);
  upload.keep_alive_for(stream);
}

void enqueue_dma(const SegmentLists& segments, int gpu, Stream stream) {
  std::vector<void*> to;
  std::vector<void*> from;
  std::vector<std::size_t> sizes;
  for (const SegmentLists::List& list : segments.lists) {
    for (const Segment& segment : list.segments) {
      to.push_back(reinterpret_cast<void*>(segment.destination));
      from.push_back(reinterpret_cast<void*>(segment.source));
      sizes.push_back(segment.bytes);
    }
  }
  // The driver spends half a microsecond on each copy, and starts none until it has processed the
  // whole batch. So submit a small batch first, and then ever larger ones.
  const auto submit = [&](Stream on) {
    for (std::size_t at = 0; at < sizes.size();) {
      const std::size_t count = std::min(at + 64, sizes.size() - at);
      gpu::copy_batch(&to[at], &from[at], &sizes[at], count, on);
      at += count;
    }
  };
  if (sizes.size() == 1) {
    gpu::copy_async(to[0], from[0], sizes[0], stream);
  } else if (!gpu::is_default(stream)) {
    submit(stream);
  } else {
    // CUDA refuses a batch on a default stream, so use another stream and order it with events.
    const ContextPool::PooledContext side_context = ContextPool::shared().acquire(gpu);
    gpu::record(side_context->event(), stream);
    gpu::wait(side_context->stream(), side_context->event());
    submit(side_context->stream());
    gpu::record(side_context->event(), side_context->stream());
    gpu::wait(stream, side_context->event());
  }
}

}  // namespace kvferry::detail
