// Inline PTX for steps of the inner loops that the compiler would make twice as long.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "runtime/cuda/warp.cuh"

namespace kvferry::detail::topk {

// NOLINTBEGIN(readability-non-const-parameter): it cannot see into asm.

__device__ __forceinline__ void count_if_at_least(std::uint32_t& count, float score, float least) {
  asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; @p add.u32 %0, %0, 1; }"
      : "+r"(count)
      : "f"(score), "f"(least));
}

__device__ __forceinline__ std::uint32_t shared_address(const void* shared) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared));
}

/// Lane 0 adds `amount` to a counter in shared memory, and gets the old value. Other lanes get 0.
__device__ __forceinline__ std::uint32_t add_on_first_lane(std::uint32_t* counter,
                                                           std::uint32_t amount) {
  // A lane-dependent address keeps the compiler from adding its own warp aggregation.
  const std::uint32_t lane = lane_id();
  std::uint32_t old = 0;
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %3, 0; @p atom.shared.add.u32 %0, [%1], %2; }"
               : "+r"(old)
               : "r"(shared_address(counter + lane)), "r"(amount), "r"(lane)
               : "memory");
  return old;
}

/// Increments a counter in shared memory, without the compiler's aggregation over the warp, which
/// only pays when many lanes call it.
__device__ __forceinline__ std::uint32_t add_one(std::uint32_t* counter) {
  std::uint32_t old = 0;
  asm volatile("atom.shared.inc.u32 %0, [%1], 0x7FFFFFFF;"
               : "=r"(old)
               : "r"(shared_address(counter))
               : "memory");
  return old;
}

/// For each of the lowest four `bits` that is set, stores `slot` plus its number in shared memory.
__device__ __forceinline__ void append_slots(std::uint32_t* to, std::uint32_t bits,
                                             std::uint32_t slot) {
  std::uint32_t address = shared_address(to);
#pragma unroll
  for (std::uint32_t i = 0; i < 4; ++i) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], %2; @p add.u32 %0, %0, 4; }"
        : "+r"(address)
        : "r"(bits & 1U << i), "r"(slot + i)
        : "memory");
  }
}

/// Appends indices to a list in shared memory, and stores each score `Bytes` after its index.
template <std::uint32_t Bytes>
class Appender {
 public:
  explicit __device__ __forceinline__ Appender(std::uint32_t* first)
      : address_(shared_address(first)) {}

  __device__ __forceinline__ void append_if_at_least(float test, float least, std::uint32_t index,
                                                     float score) {
    asm volatile(
        "{ .reg .pred p; setp.ge.f32 p, %1, %2; @p st.shared.u32 [%0], %3; "
        "@p st.shared.f32 [%0 + %5], %4; @p add.u32 %0, %0, 4; }"
        : "+r"(address_)
        : "f"(test), "f"(least), "r"(index), "f"(score), "n"(Bytes)
        : "memory");
  }

 private:
  std::uint32_t address_;
};

// NOLINTEND(readability-non-const-parameter)

}  // namespace kvferry::detail::topk
