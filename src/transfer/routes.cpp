#include "transfer/routes.hpp"

#include <algorithm>
#include <bit>

namespace kvferry::detail {
namespace {

// A share is cut into at least this many chunks, so that gather, transport and scatter overlap,
// unless that would make them smaller than this part of the largest.
constexpr std::uint64_t kWantedChunks = 4;
constexpr std::uint64_t kSmallestPart = 8;

Staging stage(const Source& source, const Share& share, const SpanData& destination,
              const Credits& credits) {
  const Device device = destination.cache->device;
  const bool through_device =
      device.is_gpu() && source.span->cache->device.is_gpu() && source.carries_device_memory;
  Staging staging;
  staging.scatter = std::make_shared<Plan>(Plan::scatter(*source.span, share.boxes, destination));
  staging.memory = staging_memory(device, through_device);
  const std::uint64_t largest =
      std::min(credits.sizes(staging.memory.kind).chunk_bytes,
               through_device ? source.device_chunk_bytes : source.host_chunk_bytes);
  staging.chunk_bytes =
      std::clamp(std::bit_ceil(share.bytes / kWantedChunks), largest / kSmallestPart, largest);
  staging.chunks = staging.scatter->chunk_count(staging.chunk_bytes);
  return staging;
}

}  // namespace

Routes choose_routes(std::span<const Source* const> sources, const SpanData& destination,
                     const Ground& ground) {
  std::vector<SpanPtr> spans;
  spans.reserve(sources.size());
  for (const Source* source : sources) spans.push_back(source->span);
  std::vector<Share> direct = elect(spans, destination);

  Routes routes;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Source& source = *sources[i];
    Routes::Route& route = routes.sources.emplace_back();
    route.share.bytes = direct[i].bytes;
    if (direct[i].bytes == 0) continue;
    if (source.obstacle.empty()) {
      require_apart(*source.span, destination);
      continue;
    }
    require_match(ground.options.path != Path::direct,
                  "path is \"direct\", but a source cannot be mapped: ", source.obstacle);
    route.share = std::exchange(direct[i], {});
    route.staging = stage(source, route.share, destination, ground.credits);
  }
  if (std::ranges::any_of(direct, &Share::bytes)) {
    routes.direct = std::make_shared<Plan>(Plan::copy(spans, direct, destination));
  }
  return routes;
}

}  // namespace kvferry::detail
