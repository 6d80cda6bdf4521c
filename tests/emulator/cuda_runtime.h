// The part of CUDA that the top-k, hot-cache and packing kernels use, implemented on the emulator's
// fibers.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "fibers.hpp"

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(...)

namespace emulator = kvferry::test::emulator;
using std::max;
using std::min;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct dim1 {
  unsigned x;
};

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }

#define threadIdx (dim1{emulator::thread()})
#define gridDim (dim1{1})
#define blockIdx (dim1{emulator::cluster().number})
inline dim1 __clusterIdx() { return blockIdx; }
inline unsigned __clusterSizeInBlocks() { return emulator::cluster().blocks; }
inline unsigned __clusterRelativeBlockRank() { return emulator::block(); }
inline void* __cluster_map_shared_rank(void* own, unsigned rank) {
  return emulator::shared(rank) +
         (static_cast<std::byte*>(own) - emulator::shared(emulator::block()));
}

inline void __syncthreads() { emulator::sync_block(); }
inline int __syncthreads_or(int holds) {
  static std::atomic<int> any{0};  // Works only if one block runs at a time.
  __syncthreads();
  any.fetch_or(holds, std::memory_order_relaxed);
  __syncthreads();
  const int result = any.load(std::memory_order_relaxed);
  __syncthreads();
  any.store(0, std::memory_order_relaxed);
  return result;
}
inline void __cluster_barrier_arrive() { emulator::arrive_at_cluster(true); }
inline void __cluster_barrier_arrive_relaxed() { emulator::arrive_at_cluster(false); }
inline void __cluster_barrier_wait() { emulator::wait_for_cluster(); }
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}

inline unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) {
  return emulator::exchange(value).at(lane);
}
inline unsigned __shfl_up_sync(unsigned mask, unsigned value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
inline std::uint64_t __shfl_sync(unsigned mask, std::uint64_t value, unsigned lane) {
  const std::uint64_t high = __shfl_sync(mask, static_cast<unsigned>(value >> 32U), lane);
  return high << 32U | __shfl_sync(mask, static_cast<unsigned>(value), lane);
}
inline void __syncwarp() { emulator::sync_warp(); }
inline unsigned __reduce_min_sync(unsigned, unsigned value) {
  return std::ranges::min(emulator::exchange(value));
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  return std::ranges::max(emulator::exchange(value));
}
inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const auto& all = emulator::exchange(value);
  return std::reduce(all.begin(), all.end());
}

inline unsigned __ballot_sync(unsigned, int holds) {
  const unsigned own = holds == 0 ? 0 : 1U << threadIdx.x % 32;
  return __reduce_add_sync(~0U, own);
}

template <typename Word>
Word atomicAdd(Word* word, std::type_identity_t<Word> amount) {
  return std::atomic_ref(*word).fetch_add(amount, std::memory_order_relaxed);
}
inline unsigned atomicExch(unsigned* word, unsigned value) {
  return std::atomic_ref(*word).exchange(value, std::memory_order_relaxed);
}

template <typename T>
T __ldg(const T* address) {
  emulator::check_read(address, sizeof(T));
  return *address;
}
template <typename T>
T __ldcs(const T* address) {
  return __ldg(address);
}

template <typename T>
T __ldcg(const T* address) {
  return __ldg(address);
}
template <typename T>
void __stcg(T* address, T value) {
  *address = value;
}

inline unsigned __popc(unsigned bits) { return static_cast<unsigned>(std::popcount(bits)); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __saturatef(float value) { return value > 0 ? min(value, 1.0F) : 0; }
inline float __fdividef(float a, float b) { return std::abs(b) > 0x1p126F ? a * 0 : a / b; }
inline float __fadd_rn(float a, float b) {
  return std::isnan(a + b) ? __uint_as_float(0x7FFFFFFF) : a + b;
}
inline int __ffs(int value) {
  return value == 0 ? 0 : std::countr_zero(static_cast<unsigned>(value)) + 1;
}
inline unsigned __vimax3_u16x2(unsigned a, unsigned b, unsigned c) {
  return max({a >> 16U, b >> 16U, c >> 16U}) << 16U | max({a & 0xFFFFU, b & 0xFFFFU, c & 0xFFFFU});
}
inline unsigned __vimax3_s16x2(unsigned a, unsigned b, unsigned c) {
  constexpr unsigned kSigns = 0x80008000;
  return __vimax3_u16x2(a ^ kSigns, b ^ kSigns, c ^ kSigns) ^ kSigns;
}
inline int __clz(int value) { return std::countl_zero(static_cast<unsigned>(value)); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32U | low;
  unsigned picked = 0;
  for (unsigned i = 0; i < 4; ++i) {
    picked |= static_cast<unsigned>(bytes >> 8 * (selector >> 4 * i & 7U) & 255U) << 8 * i;
  }
  return picked;
}
