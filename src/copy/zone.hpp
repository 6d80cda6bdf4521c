#pragma once

#include <cstdint>

namespace kvferry::detail {

/// A kernel's small accesses to host memory are bound by address translation: they run up to three
/// times as fast within 512 MiB as when spread over a whole pool. So kernels order their accesses
/// by zones of this size.
constexpr std::uint64_t kZoneBytes = 256U << 20U;

}  // namespace kvferry::detail
