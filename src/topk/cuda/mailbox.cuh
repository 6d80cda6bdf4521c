// Messages between the blocks of a cluster. A cluster's barrier would do too, but to publish writes
// it takes a fence over the whole GPU, which costs as much as the rest of an exchange.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "topk/cuda/ptx.cuh"

namespace kvferry::detail::topk {

/// Counts the bytes that arrive in a block's shared memory, in rounds. Each block has its own, at
/// the same address, and must not exit while bytes are on their way to it. Its methods need sm_90.
class Mailbox {
 public:
  /// One thread calls it. A cluster's barrier must follow before any block sends.
  __device__ __forceinline__ void open() {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
            shared_address(&state_))
        : "memory");
  }

  /// One thread calls it in each round. The bytes may have arrived already.
  __device__ __forceinline__ void expect(std::uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&state_)),
        "r"(bytes)
        : "memory");
  }

  /// Stores `value` in block `rank`, at the address that `to` has in this block.
  __device__ __forceinline__ void send(std::uint32_t rank, uint4* to, uint4 value) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
        "[%1];" ::"r"(address_in(rank, to)),
        "r"(address_in(rank, &state_)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
        : "memory");
  }
  __device__ __forceinline__ void send(std::uint32_t rank, std::uint64_t* to, std::uint64_t value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %2, [%1];" ::"r"(
                     address_in(rank, to)),
                 "r"(address_in(rank, &state_)), "l"(value)
                 : "memory");
  }

  /// Returns once the round's bytes are visible. Rounds count from 0.
  __device__ __forceinline__ void wait(std::uint32_t round) {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, "
        "[%0], %1; @!p bra again; }" ::"r"(shared_address(&state_)),
        "r"(round % 2)
        : "memory");
  }

 private:
  static __device__ __forceinline__ std::uint32_t address_in(std::uint32_t rank, const void* own) {
    std::uint32_t address = shared_address(own);
    asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  std::uint64_t state_;
};

}  // namespace kvferry::detail::topk
