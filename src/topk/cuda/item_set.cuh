// A set of the items that a block keeps in its registers.
#pragma once

#include <cstdint>

#include "runtime/cuda/ptx.cuh"
#include "topk/cuda/scores.cuh"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// A thread's part of the set, with a bit for each of its items.
template <std::uint32_t Threads>
struct ItemSet {
  using Items = RegisterItems<Threads>;

  /// Numbers the block's members in the order of their slots.
  struct Numbering {
    std::uint32_t first_in_quad[Items::kQuads];  ///< Of this thread's quads.
    std::uint32_t total;
  };

  std::uint32_t bits = 0;

  static __device__ __forceinline__ std::uint32_t thread_of(std::uint32_t slot) {
    return slot / 4 % Threads;
  }
  static __device__ __forceinline__ std::uint32_t bit_of(std::uint32_t slot) {
    return 1U << (slot / (4 * Threads) * 4 + slot % 4);
  }

  /// Calls `visit(score, bit)` for all of this thread's items, the padding in a last quad too.
  template <typename Visit>
  static __device__ __forceinline__ void for_each_item(const Items& items, const Visit& visit) {
#pragma unroll
    for (std::uint32_t quad = 0; quad < Items::kQuads; ++quad) {
      if (Items::slot_of(quad) >= items.count) break;
      const Quad scores = Float32::to_float(items.vectors[quad]);
#pragma unroll
      for (std::uint32_t i = 0; i < 4; ++i) visit(scores.at[i], 1U << (4 * quad + i));
    }
  }

  /// Calls `visit(score, slot)` for this thread's members. Its code is short, and slow for many.
  template <typename Visit>
  __device__ __forceinline__ void for_each_of_few(const Items& items, const Visit& visit) const {
#pragma unroll 1
    for (std::uint32_t left = bits; left != 0;) {
      const auto item = static_cast<std::uint32_t>(31 - __clz(static_cast<int>(left)));
      left ^= 1U << item;
      // An index that is not constant would move the items out of the registers.
      const auto pick = [&](std::uint32_t bit, auto if_clear, auto if_set) {
        return (item & bit) == 0 ? if_clear : if_set;
      };
      const uint4 quad = pick(8, pick(4, items.vectors[0], items.vectors[1]),
                              pick(4, items.vectors[2], items.vectors[3]));
      visit(__uint_as_float(pick(2, pick(1, quad.x, quad.y), pick(1, quad.z, quad.w))),
            Items::slot_of(item / 4) + item % 4);
    }
  }

  /// Calls `visit(bit)` for the members in one of this thread's quads, in order.
  template <typename Visit>
  __device__ __forceinline__ void for_each_in(std::uint32_t quad, const Visit& visit) const {
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      const std::uint32_t bit = 1U << (4 * quad + i);
      if ((bits & bit) != 0) visit(bit);
    }
  }

  /// Writes the slots of a quad's members to shared memory, in order.
  __device__ __forceinline__ void list_quad(std::uint32_t quad, std::uint32_t* to) const {
    append_slots(to, bits >> (4 * quad), Items::slot_of(quad));
  }

  /// The same for all of this thread's members, in any order. `few` only affects the speed.
  __device__ __forceinline__ void list(std::uint32_t* to, bool few) const {
    if (few) {
      for_each_of_few({}, [&](float, std::uint32_t slot) { *to++ = slot; });
      return;
    }
#pragma unroll
    for (std::uint32_t quad = 0; quad < Items::kQuads; ++quad) {
      if (quad == Items::kQuads / 2 && bits >> (4 * quad) == 0) break;
      list_quad(quad, to + __popc(bits & ((1U << (4 * quad)) - 1)));
    }
  }

  /// All threads must call it. It has one barrier, and needs another before the next call.
  __device__ __forceinline__ Numbering number(std::uint32_t (&warp_counts)[kWarpSize]) const {
    // One scan counts the members of all four quads, in a byte each: the quads 0, 2, 1 and 3.
    const std::uint32_t spread = (bits | bits << 12U) & 0x0F0F0F0FU;
    const std::uint32_t pairs = spread - (spread >> 1U & 0x05050505U);
    const std::uint32_t own = (pairs & 0x03030303U) + (pairs >> 2U & 0x03030303U);
    const std::uint32_t in_warp = warp_scan(own) - own;
    if (lane_id() == kWarpSize - 1) warp_counts[warp_id()] = in_warp + own;
    __syncthreads();
    const std::uint32_t counts = lane_id() < Threads / kWarpSize ? warp_counts[lane_id()] : 0;
    Numbering numbering{};
#pragma unroll
    for (std::uint32_t half = 0; half < 2; ++half) {
      // Sums over warps need 16 bits, so these are of two quads.
      const std::uint32_t two = counts >> (8 * half) & 0x00FF00FFU;
      const std::uint32_t totals = __reduce_add_sync(kAllLanes, two);
      const std::uint32_t before = __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? two : 0) +
                                   (in_warp >> (8 * half) & 0x00FF00FFU);
      numbering.first_in_quad[2 * half] = numbering.total + (before & 0xFFFFU);
      numbering.total += totals & 0xFFFFU;
      numbering.first_in_quad[2 * half + 1] = numbering.total + (before >> 16U);
      numbering.total += totals >> 16U;
    }
    return numbering;
  }
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
