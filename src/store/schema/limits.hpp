// The store's limits. docs/store.md states the same figures.
#pragma once

#include <cstdint>

namespace kvferry::detail::store {

constexpr std::int64_t kMaxPageTokens = 1 << 16;
constexpr std::int64_t kMaxKeys = 1 << 20;
constexpr std::int64_t kMaxKeyBytes = 256;
constexpr std::int64_t kMaxSpecs = 1024;
constexpr std::int64_t kMaxHostBytes = std::int64_t{1} << 44;
constexpr std::int64_t kMaxConnections = 1024;
constexpr std::uint64_t kMaxEventsKept = 1U << 18U;
constexpr std::uint64_t kMaxEventsInACall = 4096;

}  // namespace kvferry::detail::store
