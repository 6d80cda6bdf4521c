// The limits that docs/caches.md states. They keep a plan's index arithmetic within 32 bits.
#pragma once

#include <cstdint>

namespace kvferry::detail {

constexpr std::int64_t kMaxPlanes = 1024;
constexpr std::int64_t kMaxLayerId = 65535;
constexpr std::int64_t kMaxDims = 4;
constexpr std::int64_t kMaxTextBytes = 4096;
constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;
constexpr std::int64_t kMaxHeads = std::int64_t{1} << 30;
constexpr std::int64_t kMaxBlocks = (std::int64_t{1} << 31) - 1;
/// The limit for one row, including all the heads that a rank holds.
constexpr std::int64_t kMaxRowBytes = std::int64_t{1} << 30;
/// The limit for an array's footprint. A span's cells may take half of it.
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 48;

}  // namespace kvferry::detail
