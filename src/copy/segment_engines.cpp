#include "copy/segment_engines.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "copy/launch.hpp"
#include "copy/upload.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

/// Cuts segments into strips. Calls `add(strip, starts_a_bundle)` for each.
template <typename Add>
void for_each_strip(std::span<const Segment> segments, const Add& add) {
  std::uint32_t count = StripList::kMostInBundle;
  std::uint64_t bundled = 0;
  for (const Segment& segment : segments) {
    for (std::uint64_t at = 0; at < segment.bytes; at += Strip::kMostBytes) {
      const std::uint64_t bytes = std::min<std::uint64_t>(Strip::kMostBytes, segment.bytes - at);
      const bool full = count == StripList::kMostInBundle || bundled + bytes > Strip::kMostBytes;
      count = full ? 1 : count + 1;
      bundled = full ? bytes : bundled + bytes;
      add(Strip::of(segment.source + at, segment.destination + at, bytes), full);
    }
  }
}

}  // namespace

unsigned sms_for(std::uint64_t bytes, int most, int gpu) {
  const auto usable = static_cast<std::uint64_t>(std::min(most, gpu::properties(gpu).sm_count));
  return static_cast<unsigned>(std::min(usable, bytes / gpu::kSmTileBytes + 1));
}

void enqueue_kernel(std::span<const Segment> segments, unsigned blocks, int gpu, Stream stream) {
  std::size_t strips = 0;
  std::size_t bundles = 0;
  for_each_strip(segments, [&](const Strip&, bool starts) {
    ++strips;
    bundles += starts ? 1 : 0;
  });
  require_within(static_cast<std::int64_t>(strips), 1, std::numeric_limits<std::int32_t>::max(),
                 "the number of 8 KiB strips in the batch");
  const std::size_t starts_at = strips * sizeof(Strip);
  const auto fill = [&](std::byte* image) {
    auto* next_strip = reinterpret_cast<Strip*>(image);
    auto* next_start = reinterpret_cast<std::uint32_t*>(image + starts_at);
    std::uint32_t count = 0;
    for_each_strip(segments, [&](const Strip& strip, bool starts) {
      if (starts) *next_start++ = count;
      next_strip[count++] = strip;
    });
    *next_start = count;
  };
  const Upload upload(starts_at + (bundles + 1) * sizeof(std::uint32_t), fill,
                      ContextPool::shared(), gpu, stream);
  gpu::launch_strips({.strips = reinterpret_cast<const Strip*>(upload.image()),
                      .starts = reinterpret_cast<const std::uint32_t*>(upload.image() + starts_at),
                      .bundles = static_cast<std::uint32_t>(bundles)},
                     blocks, stream);
  upload.keep_for(stream);
}

void enqueue_dma(std::span<const Segment> segments, int gpu, Stream stream) {
  std::vector<void*> to;
  std::vector<void*> from;
  std::vector<std::size_t> sizes;
  for (const Segment& segment : segments) {
    to.push_back(reinterpret_cast<void*>(segment.destination));
    from.push_back(reinterpret_cast<void*>(segment.source));
    sizes.push_back(segment.bytes);
  }
  if (segments.size() == 1) {
    gpu::copy_async(to[0], from[0], sizes[0], stream);
  } else if (!gpu::is_default(stream)) {
    gpu::copy_batch(to.data(), from.data(), sizes.data(), sizes.size(), stream);
  } else {
    // A batch cannot go on the default stream, so it makes a detour.
    const ContextPool::Lease detour = ContextPool::shared().acquire(gpu);
    gpu::record(detour->event(), stream);
    gpu::wait(detour->stream(), detour->event());
    gpu::copy_batch(to.data(), from.data(), sizes.data(), sizes.size(), detour->stream());
    gpu::record(detour->event(), detour->stream());
    gpu::wait(stream, detour->event());
  }
}

}  // namespace kvferry::detail
