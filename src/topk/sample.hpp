// How a row is sampled, and how far down the sample its threshold lies.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail::topk {

/// One place below `positions` in each of 2^`bits` equal stretches, ascending. Within its stretch
/// it is scattered, so that no period in the row can hide from the sample.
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

/// Where `expected` of a row's k largest are expected in the sample, a rank in it that they fall
/// short of in all but about one row in 100,000.
KVFERRY_HOST_DEVICE float safe_rank(float expected) {
  return expected + 4.5F * fast_sqrt(expected) + 5;
}

}  // namespace kvferry::detail::topk
