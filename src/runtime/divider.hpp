#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define KVFERRY_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KVFERRY_HOST_DEVICE inline
#endif

namespace kvferry::detail {

/// Divides numbers below 2^31 by a fixed divisor, with a multiplication and a shift.
struct Divider {
  std::uint32_t value = 1;
  std::uint32_t multiplier = 1U << 31U;
  std::uint32_t shift = 31;

  /// For 1 <= value < 2^31.
  static Divider by(std::int64_t value) {
    const auto divisor = static_cast<std::uint64_t>(value);
    const auto shift =
        static_cast<std::uint32_t>(divisor == 1 ? 31 : 95 - __builtin_clzll(divisor - 1));
    return {.value = static_cast<std::uint32_t>(divisor),
            .multiplier = static_cast<std::uint32_t>(((1ULL << shift) + divisor - 1) / divisor),
            .shift = shift};
  }

  [[nodiscard]] KVFERRY_HOST_DEVICE std::uint32_t quotient(std::uint32_t n) const {
    return static_cast<std::uint32_t>(static_cast<std::uint64_t>(n) * multiplier >> shift);
  }

  /// Returns the quotient and leaves the remainder in `n`.
  KVFERRY_HOST_DEVICE std::uint32_t split(std::uint32_t& n) const {
    const std::uint32_t q = quotient(n);
    n -= q * value;
    return q;
  }
};

}  // namespace kvferry::detail
