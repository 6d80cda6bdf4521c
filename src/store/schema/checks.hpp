// What both a client and the store itself ask of a call.
#pragma once

#include <cstdint>
#include <span>

#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// Throws unless a store with such pages can hold these caches, which are of one model.
void require_storable(std::span<const CacheSpec> specs, std::int64_t page_tokens);
/// Throws unless a store of this size and with such pages can take the put.
void require_valid_put(const SpanSelection& selection, const PageKeys& keys,
                       std::int64_t page_tokens, std::uint64_t pool_bytes);

}  // namespace kvferry::detail::store
