#include "transfer/protocol/routes.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace kvferry::detail {
namespace {

// A wave is cut into at least this many chunks, so that gather, transport and scatter overlap,
// unless that would make them smaller than this part of the largest.
constexpr std::uint64_t kWantedChunks = 4;
constexpr std::uint64_t kSmallestPart = 8;

Staging stage(const Source& source, Device device, const Credits& credits) {
  const bool through_device =
      device.is_gpu() && source.span->cache->device.is_gpu() && source.carries_device_memory;
  const Memory memory = staging_memory(device, through_device);
  return {.memory = memory,
          .largest_chunk_bytes =
              std::min(credits.sizes(memory.kind).chunk_bytes,
                       through_device ? source.device_chunk_bytes : source.host_chunk_bytes)};
}

}  // namespace

std::vector<Route> choose_routes(std::span<const Source* const> sources,
                                 const SpanData& destination, const ProtocolState& state) {
  std::vector<SpanPtr> spans;
  spans.reserve(sources.size());
  for (const Source* source : sources) spans.push_back(source->span);
  std::vector<Share> shares = elect(spans, destination);

  std::vector<Route> routes(sources.size());
  std::optional<bool> from_gpus;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Source& source = *sources[i];
    routes[i].share = std::move(shares[i]);
    if (routes[i].share.bytes == 0) continue;
    if (source.obstacle.empty()) {
      require_apart(*source.span, destination);
      const bool on_gpu = source.span->cache->device.is_gpu();
      require_match(std::exchange(from_gpus, on_gpu).value_or(on_gpu) == on_gpu,
                    "path is \"direct\", but some sources are on a GPU and others are not");
      continue;
    }
    require_match(state.options.path != Path::direct,
                  "path is \"direct\", but a source cannot be mapped: ", source.obstacle);
    routes[i].staging = stage(source, destination.cache->device, state.credits);
  }
  return routes;
}

Wave plan_wave(const Staging& staging, const SpanData& source, const Share& cells,
               const SpanData& destination, std::uint64_t first, bool busy) {
  const std::uint64_t largest = staging.largest_chunk_bytes;
  // Beside other waves it overlaps with them. Then few chunks are best, if they fill their regions.
  const std::uint64_t wanted =
      busy ? std::bit_floor(cells.bytes) : std::bit_ceil(cells.bytes / kWantedChunks);
  return {.plan = std::make_shared<Plan>(Plan::scatter(source, cells.boxes, destination)),
          .memory = staging.memory,
          .chunk_bytes = std::clamp(wanted, largest / kSmallestPart, largest),
          .first = first};
}

}  // namespace kvferry::detail
