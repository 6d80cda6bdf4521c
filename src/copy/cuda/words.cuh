// Dispatches from a word size known at run time to a word type.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace kvferry::detail::gpu {

/// Calls `use` with a value of the type that is `bytes` wide.
template <typename Use>
__device__ __forceinline__ void with_word(std::uint32_t bytes, const Use& use) {
  if (bytes == 16) {
    use(uint4{});
  } else if (bytes == 8) {
    use(uint2{});
  } else if (bytes == 4) {
    use(std::uint32_t{});
  } else if (bytes == 2) {
    use(std::uint16_t{});
  } else {
    use(std::uint8_t{});
  }
}

}  // namespace kvferry::detail::gpu
