#pragma once

#include <cstdint>

namespace kvferry::detail::store {

/// Which way an operation copies: a put from a cache to the pool, a restore back to a cache.
enum class OperationKind : std::uint8_t { put, restore };

}  // namespace kvferry::detail::store
