#include "transfer/protocol/peer_caches.hpp"

#include <algorithm>
#include <bit>

namespace kvferry::detail {
namespace {

constexpr Duration kRetryAfter = std::chrono::seconds(5);

bool is_chunk_size(std::uint64_t bytes) {
  return std::has_single_bit(bytes) &&
         bytes >= ArenaSizes::choose(Memory::Kind::host, ArenaSizes::kMinArenaBytes).chunk_bytes;
}

/// Why a mapping is not even tried, or null.
const char* policy_against_mapping(Path path, Device source) {
  if (path == Path::staged) return "the receiver's path is \"staged\"";
  if (path == Path::automatic && !source.is_gpu()) return "the source's cache is in host memory";
  return nullptr;
}

}  // namespace

void PeerCaches::learn(message::Describe describe) {
  validate(describe.description);
  require(!caches_.contains(describe.cache), "a cache is described twice");
  auto cache = std::make_shared<CacheData>();
  static_cast<CacheDescription&>(*cache) = std::move(describe.description);
  PeerCache& known = caches_[describe.cache];
  known.described = std::move(cache);
  known.exported = std::make_shared<CacheExport>(std::move(describe.exported));
}

void PeerCaches::remember(event::MapEnded route, Time now) {
  PeerCache* known = find_in(caches_, route.cache);
  if (known == nullptr) return;
  const auto approach = std::ranges::find(known->approaches, route.reader, &ReaderMapping::reader);
  if (approach == known->approaches.end()) return;
  if (route.transient) approach->expires = now + kRetryAfter;
  approach->route = std::move(route);
}

std::optional<Source> PeerCaches::open(LinkId link, const message::Offer& offer,
                                       const event::Receive& receive, ProtocolState& state) {
  PeerCache* known = find_in(caches_, offer.cache);
  require(known != nullptr, "an offer is of an unknown cache");
  require(is_chunk_size(offer.host_chunk_bytes) && is_chunk_size(offer.device_chunk_bytes),
          "an offer has no valid size of chunks");
  const Device reader = receive.reader(known->described->device);
  const char* policy = policy_against_mapping(state.options.path, known->described->device);
  std::erase_if(known->approaches,
                [&](const ReaderMapping& each) { return each.expires <= state.now; });
  const auto approach = std::ranges::find(known->approaches, reader, &ReaderMapping::reader);
  if (approach == known->approaches.end()) {
    known->approaches.push_back({.reader = reader});
    state.emit(action::MapCache{.link = link,
                                .cache = offer.cache,
                                .reader = reader,
                                .described = known->described,
                                .exported = policy == nullptr ? known->exported : nullptr});
    return std::nullopt;
  }
  const std::optional<event::MapEnded>& route = approach->route;
  if (!route) return std::nullopt;
  const CachePtr mapped = route->mapping.cache.lock();
  std::string obstacle = policy == nullptr ? route->obstacle : policy;
  if (!mapped && obstacle.empty()) obstacle = "the source's cache is gone";
  return Source{.span = make_span(mapped ? mapped : known->described, offer.span),
                .obstacle = std::move(obstacle),
                .carries_device_memory = route->carries_device_memory,
                .host_chunk_bytes = offer.host_chunk_bytes,
                .device_chunk_bytes = offer.device_chunk_bytes};
}

}  // namespace kvferry::detail
