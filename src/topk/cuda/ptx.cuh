// Steps of the inner loops that the compiler would make twice as long, and a prefetch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace kvferry::detail::topk {

// NOLINTBEGIN(readability-non-const-parameter): it cannot see into asm.

/// The sum over this lane and those below it.
__device__ __forceinline__ std::uint32_t warp_scan(std::uint32_t value) {
#pragma unroll
  for (std::uint32_t step = 1; step < 32; step *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
        : "+r"(value)
        : "r"(step));
  }
  return value;
}

__device__ __forceinline__ void count_if_at_least(std::uint32_t& count, float score, float least) {
  asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; @p add.u32 %0, %0, 1; }"
      : "+r"(count)
      : "f"(score), "f"(least));
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A word in the shared memory of this block or, if `Remote`, of the first of its cluster.
template <bool Remote>
struct SharedWord {
  std::uint32_t address;

  static __device__ __forceinline__ SharedWord at(void* own) {
    auto word = static_cast<std::uint32_t>(__cvta_generic_to_shared(own));
    if constexpr (Remote) asm("mapa.shared::cluster.u32 %0, %0, 0;" : "+r"(word));
    return {word};
  }

  __device__ __forceinline__ SharedWord operator+(std::uint32_t words) const {
    return {address + 4 * words};
  }

  /// If `wanted`, adds to it and returns what it was.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t add_if(bool wanted,
                                                                std::uint32_t amount) const {
    std::uint32_t old = 0;
#define KVFERRY_ADD(space)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p atom." space ".add.u32 %0, [%1], %2; }" \
               : "+r"(old)                                                                       \
               : "r"(address), "r"(amount), "r"(static_cast<std::uint32_t>(wanted))              \
               : "memory")
    if constexpr (Remote) {
      KVFERRY_ADD("shared::cluster");
    } else {
      KVFERRY_ADD("shared");
    }
#undef KVFERRY_ADD
    return old;
  }

  /// If `test >= least`: stores `index` here and `score` so many bytes on, and moves on a word.
  template <std::uint32_t Bytes>
  __device__ __forceinline__ void append_if_at_least(float test, float least, std::uint32_t index,
                                                     float score) {
#define KVFERRY_APPEND(space)                                               \
  asm volatile("{ .reg .pred p; setp.ge.f32 p, %1, %2; @p st." space        \
               ".u32 [%0], %3; "                                            \
               "@p st." space ".f32 [%0 + %5], %4; @p add.u32 %0, %0, 4; }" \
               : "+r"(address)                                              \
               : "f"(test), "f"(least), "r"(index), "f"(score), "n"(Bytes)  \
               : "memory")
    if constexpr (Remote) {
      KVFERRY_APPEND("shared::cluster");
    } else {
      KVFERRY_APPEND("shared");
    }
#undef KVFERRY_APPEND
  }
};

// NOLINTEND(readability-non-const-parameter)

}  // namespace kvferry::detail::topk
