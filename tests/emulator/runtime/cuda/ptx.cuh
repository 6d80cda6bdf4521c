// Replaces src/runtime/cuda/ptx.cuh with plain C++, by coming first on the include path.
#pragma once

#include "runtime/cuda/warp.cuh"

namespace kvferry::detail {

inline std::uint32_t warp_scan(std::uint32_t value) {
  const auto& all = emulator::exchange(value);
  return std::reduce(all.begin(), all.begin() + lane_id() + 1);
}

inline void prefetch_to_l2(const void* address) { emulator::check_read(address, 1); }

}  // namespace kvferry::detail
