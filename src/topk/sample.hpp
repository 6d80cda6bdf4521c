// How a row is sampled, and how far down the sample its threshold lies.
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/divider.hpp"

namespace kvferry::detail::topk {

/// One place below `places` in each of 2^`bits` equal stretches, ascending. Within its stretch it
/// is scattered, so that no period in the row can hide from the sample.
KVFERRY_HOST_DEVICE std::uint32_t sample_place(std::uint32_t stretch, std::uint32_t bits,
                                               std::uint32_t places, std::uint32_t seed) {
  std::uint32_t noise = (stretch + (seed << 16U)) * 0x9E3779B1U;
  noise = (noise ^ (noise >> 15U)) * 0x85EBCA6BU;
  const std::uint32_t fraction = (stretch << (32 - bits)) | (noise >> bits);
#ifdef __CUDA_ARCH__
  return __umulhi(fraction, places);
#else
  return static_cast<std::uint32_t>(std::uint64_t{fraction} * places >> 32U);
#endif
}

KVFERRY_HOST_DEVICE float rough_root(float value) {
#ifdef __CUDA_ARCH__
  return value * rsqrtf(value);
#else
  return std::sqrt(value);
#endif
}

/// Where `due` of a row's k largest are expected in the sample, a rank in it that they fall short
/// of in all but about one row in 100,000.
KVFERRY_HOST_DEVICE float safe_rank(float due) { return due + 4.5F * rough_root(due) + 5; }

}  // namespace kvferry::detail::topk
