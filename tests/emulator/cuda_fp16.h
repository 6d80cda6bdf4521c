// The part of CUDA's cuda_fp16.h that the top-k kernels use, for the emulator.
#pragma once

#include <cstdint>

#include "support/scores.hpp"

inline std::uint16_t __ushort_as_half(std::uint16_t bits) { return bits; }
inline float __half2float(std::uint16_t bits) {
  return static_cast<float>(kvferry::test::from_half(bits));
}
