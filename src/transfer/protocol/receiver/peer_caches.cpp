#include "transfer/protocol/receiver/peer_caches.hpp"

#include <algorithm>
#include <bit>

#include "transfer/protocol/map_helpers.hpp"

namespace kvferry::detail {
namespace {

constexpr Duration kRetryMappingAfter = std::chrono::seconds(5);

bool is_chunk_size(std::uint64_t bytes) {
  return std::has_single_bit(bytes) &&
         bytes >= ArenaSizes::choose(Memory::Kind::host, ArenaSizes::kMinArenaBytes).chunk_bytes;
}

/// An invalid argument means that the cache cannot be mapped here at all.
bool may_be_temporary(const Error& error) { return error.code() != ErrorCode::invalid_argument; }

}  // namespace

void PeerCaches::add(message::Describe describe) {
  validate(describe.description);
  require(!caches_.contains(describe.cache), "a cache is described twice");
  auto described = std::make_shared<CacheData>();
  static_cast<CacheDescription&>(*described) = std::move(describe.description);
  PeerCache& cache = caches_[describe.cache];
  cache.described = std::move(described);
  cache.exported = std::make_shared<CacheExport>(std::move(describe.exported));
}

void PeerCaches::record_mapping(event::MapEnded result, Time now) {
  PeerCache* cache = find_in(caches_, result.cache);
  if (cache == nullptr) return;
  const auto attempt = std::ranges::find(cache->mappings, result.reader, &ReaderMapping::reader);
  if (attempt == cache->mappings.end()) return;
  if (result.error && may_be_temporary(*result.error)) attempt->retry_at = now + kRetryMappingAfter;
  attempt->result = std::move(result);
}

std::optional<OfferedSource> PeerCaches::open(LinkId link, const message::Offer& offer,
                                              const event::Receive& receive, ProtocolState& state) {
  PeerCache* cache = find_in(caches_, offer.cache);
  require(cache != nullptr, "an offer is of an unknown cache");
  require(is_chunk_size(offer.host_chunk_bytes) && is_chunk_size(offer.device_chunk_bytes),
          "an offer has no valid size of chunks");
  const Device source = cache->described->device;
  PathInputs inputs{.option = state.options.path, .source = source};
  if (should_map(inputs.option, source)) {
    const event::MapEnded* result =
        cache->mapping_for(link, offer.cache, receive.reader(source), state);
    if (result == nullptr) return std::nullopt;
    inputs.mapped = result->mapping.cache.lock();
    inputs.mapping_error = result->error;
  }
  PathChoice path = choose_path(inputs);
  const auto* direct = std::get_if<DirectPath>(&path);
  SpanPtr span = make_span(direct == nullptr ? cache->described : direct->mapped, offer.span);
  const auto own_limit = [&](Memory::Kind kind) { return state.credits.sizes(kind).chunk_bytes; };
  return OfferedSource{
      .span = std::move(span),
      .path = std::move(path),
      .chunk_limits = {
          .host_bytes = std::min(offer.host_chunk_bytes, own_limit(Memory::Kind::host)),
          .device_bytes = std::min(offer.device_chunk_bytes, own_limit(Memory::Kind::device))}};
}

const event::MapEnded* PeerCaches::PeerCache::mapping_for(LinkId link, std::uint64_t id,
                                                          Device reader, ProtocolState& state) {
  std::erase_if(mappings, [&](const ReaderMapping& each) { return each.retry_at <= state.now; });
  const auto attempt = std::ranges::find(mappings, reader, &ReaderMapping::reader);
  if (attempt != mappings.end()) return attempt->result ? &*attempt->result : nullptr;
  mappings.push_back({.reader = reader});
  state.emit(action::MapCache{
      .link = link, .cache = id, .reader = reader, .described = described, .exported = exported});
  return nullptr;
}

}  // namespace kvferry::detail
