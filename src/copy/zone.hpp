#pragma once

#include <cstdint>

namespace kvferry::detail {

/// A kernel's small reads and writes of host memory are bound by address translation: they run up
/// to three times as fast from within 512 MiB as from all over a pool. So they go zone by zone.
constexpr std::uint64_t kZoneBytes = 256U << 20U;

}  // namespace kvferry::detail
