// The compact form in which segments are passed to the kernel.
#pragma once

#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail {

/// Up to 8 KiB of one segment. The size is stored in the top bytes of the two addresses.
struct alignas(16) Strip {
  static constexpr std::uint32_t kMaxStripBytes = 8U << 10U;
  static constexpr std::uint32_t kAddressBits = 56;
  static constexpr std::uint64_t kAddressMask = (std::uint64_t{1} << kAddressBits) - 1;

  std::uint64_t first = 0;
  std::uint64_t second = 0;

  static Strip of(std::uint64_t source, std::uint64_t destination, std::uint64_t bytes) {
    return {.first = source | bytes << kAddressBits,
            .second = destination | bytes >> 8U << kAddressBits};
  }

  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint64_t source() const { return first & kAddressMask; }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint64_t destination() const {
    return second & kAddressMask;
  }
  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t bytes() const {
    return static_cast<std::uint32_t>(first >> kAddressBits | second >> kAddressBits << 8U);
  }
};

struct StripList {
  const Strip* strips = nullptr;
  std::uint32_t count = 0;
  std::uint32_t bundle = 1;  ///< How many strips a warp takes at a time: up to 32.
};

}  // namespace kvferry::detail
