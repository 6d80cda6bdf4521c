// Checks of a call's arguments. A client runs them to fail early, and the service runs them again.
#pragma once

#include <cstdint>
#include <span>

#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// Checks the sizes, also against this process's memory limit, and the timeout. Opens no folder.
void require_valid_options(const StoreOptions& options);
/// Throws unless `specs` are valid, name the same model, and fit pages of `page_tokens` tokens.
void require_storable(std::span<const CacheSpec> specs, std::int64_t page_tokens);
/// Throws unless the selection is storable, each of its whole pages has a key, and one of its
/// pages fits in the pool.
void require_valid_put(const SpanSelection& selection, const PageKeys& keys,
                       std::int64_t page_tokens, std::uint64_t pool_bytes);

}  // namespace kvferry::detail::store
