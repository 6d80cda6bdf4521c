// Where a row is sampled, and at which rank of the sample the threshold is set.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail::topk {

/// Stratified sampling: divides [0, positions) into 2^`bits` equal strata, and returns a position
/// in `stratum`. The position is pseudo-random, so that a periodic row cannot bias the sample.
KVFERRY_HOST_DEVICE std::uint32_t sample_position(std::uint32_t stratum, std::uint32_t bits,
                                                  std::uint32_t positions, std::uint32_t seed) {
  std::uint32_t noise = (stratum + (seed << 16U)) * 0x9E3779B1U;
  noise = (noise ^ (noise >> 15U)) * 0x85EBCA6BU;
  const std::uint32_t fraction = (stratum << (32 - bits)) | (noise >> bits);
#ifdef __CUDA_ARCH__
  return __umulhi(fraction, positions);
#else
  return static_cast<std::uint32_t>(std::uint64_t{fraction} * positions >> 32U);
#endif
}

KVFERRY_HOST_DEVICE float fast_sqrt(float value) {
#ifdef __CUDA_ARCH__
  return value * rsqrtf(value);
#else
  return std::sqrt(value);
#endif
}

/// Given that `expected` of a row's k largest scores fall into the sample on average, returns a
/// count that the actual number stays below in all but about one row in 100,000.
KVFERRY_HOST_DEVICE float safe_rank(float expected) {
  return expected + 4.5F * fast_sqrt(expected) + 5;
}

}  // namespace kvferry::detail::topk
