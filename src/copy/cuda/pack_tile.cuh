// One warp packs or unpacks one tile. The cells pass through shared memory, so that the gather and
// the scatter are those of any other copy.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "copy/packing.hpp"
#include "runtime/cuda/warp.cuh"

namespace kvferry::detail::gpu {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

constexpr std::uint32_t kQuarterVectors = packing::kQuarterBytes / sizeof(uint4);
constexpr std::uint32_t kVectorValues = sizeof(uint4) / 2;
/// How many vectors of each quarter one lane handles.
constexpr std::uint32_t kLaneVectors = kQuarterVectors / kWarpSize;

/// One warp's shared memory.
struct SharedTile {
  uint4 vectors[4 * kQuarterVectors];
  std::uint32_t header[packing::kHeaderWords];

  __device__ __forceinline__ std::byte* bytes() { return reinterpret_cast<std::byte*>(vectors); }
  __device__ __forceinline__ std::uint16_t* values() {
    return reinterpret_cast<std::uint16_t*>(vectors);
  }
};

/// The index of this lane's `i`-th vector in a quarter.
__device__ __forceinline__ std::uint32_t vector_index(std::uint32_t quarter, std::uint32_t i) {
  return quarter * kQuarterVectors + i * kWarpSize + lane_id();
}

/// Calls `change` for the four quads of one vector from each quarter.
template <typename Change>
__device__ __forceinline__ void change_quads(uint4 (&vectors)[4], const Change& change) {
  const auto one = [&](unsigned uint4::* member) {
    packing::Quad quad{.a = vectors[0].*member,
                       .b = vectors[1].*member,
                       .c = vectors[2].*member,
                       .d = vectors[3].*member};
    change(quad);
    vectors[0].*member = quad.a;
    vectors[1].*member = quad.b;
    vectors[2].*member = quad.c;
    vectors[3].*member = quad.d;
  };
  one(&uint4::x);
  one(&uint4::y);
  one(&uint4::z);
  one(&uint4::w);
}

/// A lane's part of a tile: for each `i`, its `i`-th vector of each quarter.
using LaneVectors = uint4[kLaneVectors][4];

// As signed numbers the greatest is the positive value of the highest magnitude, and as unsigned
// numbers the negative one.
__device__ __forceinline__ std::uint32_t find_base(const LaneVectors& vectors) {
  std::uint32_t positive = 0;
  std::uint32_t negative = 0;
#pragma unroll
  for (std::uint32_t i = 0; i < 4 * kLaneVectors; ++i) {
    const uint4& vector = vectors[i / 4][i % 4];
    positive = __vimax3_s16x2(__vimax3_s16x2(positive, vector.x, vector.y), vector.z, vector.w);
    negative = __vimax3_u16x2(__vimax3_u16x2(negative, vector.x, vector.y), vector.z, vector.w);
  }
  const std::uint32_t tops = __vimax3_u16x2(positive, negative & ~packing::kSigns, 0);
  const std::uint32_t top = __reduce_max_sync(kAllLanes, max(tops >> 16U, tops & 0xFFFFU));
  return packing::base_for(top & packing::kExponent);
}

/// Lists the exceptions in the header, as far as they fit, and returns their number. Bit `i` of
/// `suspects` says that this lane's `i`-th vector of the tile has some.
__device__ __forceinline__ std::uint32_t list_exceptions(SharedTile& tile, std::uint32_t base,
                                                         std::uint32_t suspects) {
  const std::uint32_t lane = lane_id();
  std::uint32_t count = 0;
  // The whole warp examines one vector at a time, with a lane for each of its values.
  while (count <= packing::kMaxExceptions) {
    const std::uint32_t lanes = __ballot_sync(kAllLanes, suspects != 0 ? 1 : 0);
    if (lanes == 0) break;
    const std::uint32_t owner = __ffs(static_cast<int>(lanes)) - 1;
    const std::uint32_t i =
        __ffs(static_cast<int>(__shfl_sync(kAllLanes, suspects, static_cast<int>(owner)))) - 1;
    if (lane == owner) suspects &= suspects - 1;
    const std::uint32_t position = (i * kWarpSize + owner) * kVectorValues + lane % kVectorValues;
    const std::uint32_t value = tile.values()[position];
    const bool is_exception = lane < kVectorValues && (value & packing::kExponent) < base;
    const std::uint32_t found = __ballot_sync(kAllLanes, is_exception ? 1 : 0);
    const std::uint32_t place = 1 + count + __popc(found & ((1U << lane) - 1));
    if (is_exception && place < packing::kHeaderWords)
      tile.header[place] = packing::make_exception(position, value);
    count += __popc(found);
  }
  return count;
}

/// Writes the tile as it is, if a spill slot is left. Returns this lane's word of the header.
__device__ __forceinline__ std::uint32_t spill_tile(const SharedTile& tile, packing::TileRef to,
                                                    std::uint32_t* spilled) {
  const std::uint32_t lane = lane_id();
  const std::uint32_t slot = __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(spilled, 1U) : 0, 0);
  auto* body = reinterpret_cast<uint4*>(to.body());
  auto* spill = reinterpret_cast<uint4*>(to.spill(slot));
  if (spill == nullptr) return 0;
#pragma unroll
  for (std::uint32_t i = 0; i < 3 * kLaneVectors; ++i)
    __stcg(body + vector_index(0, i), tile.vectors[vector_index(0, i)]);
#pragma unroll
  for (std::uint32_t i = 0; i < kLaneVectors; ++i)
    __stcg(spill + vector_index(0, i), tile.vectors[vector_index(3, i)]);
  if (lane == 0) return packing::Summary::of(0, packing::Summary::kSpilled).word;
  return lane == 1 ? slot : 0;
}

/// Packs the warp's tile, whose cells all lanes must see. `spilled` counts the buffer's spilled
/// tiles. If it ends above the buffer's slots, the buffer is incomplete.
__device__ __forceinline__ void pack_tile(SharedTile& tile, packing::TileRef to,
                                          std::uint32_t* spilled) {
  const std::uint32_t lane = lane_id();
  LaneVectors vectors;
#pragma unroll
  for (std::uint32_t i = 0; i < 4 * kLaneVectors; ++i)
    vectors[i % kLaneVectors][i / kLaneVectors] = tile.vectors[vector_index(0, i)];
  const std::uint32_t base = find_base(vectors);
  std::uint32_t suspects = 0;
#pragma unroll
  for (std::uint32_t i = 0; i < 4 * kLaneVectors; ++i) {
    auto& [x, y, z, w] = vectors[i % kLaneVectors][i / kLaneVectors];
    for (std::uint32_t* word : {&x, &y, &z, &w}) *word = packing::above_base(*word, base);
    if (((x | y | z | w) & packing::kFreeBits) != 0) suspects |= 1U << i;
  }
#pragma unroll
  for (auto& quarters : vectors)
    change_quads(quarters, [](packing::Quad& quad) { packing::pack(quad); });

  auto* body = reinterpret_cast<uint4*>(to.body());
  const std::uint32_t exceptions = list_exceptions(tile, base, suspects);
  __syncwarp();
  std::uint32_t header_word = 0;
  if (exceptions <= packing::kMaxExceptions) {
#pragma unroll
    for (std::uint32_t i = 0; i < 3 * kLaneVectors; ++i)
      __stcg(body + vector_index(0, i), vectors[i % kLaneVectors][i / kLaneVectors]);
    if (lane <= exceptions)
      header_word = lane == 0 ? packing::Summary::of(base, exceptions).word : tile.header[lane];
  } else {
    header_word = spill_tile(tile, to, spilled);
  }
  if (lane < packing::kHeaderWords)
    __stcg(reinterpret_cast<std::uint32_t*>(to.header()) + lane, header_word);
}

/// Unpacks into the warp's tile. Stays within the buffer, whatever the buffer holds.
__device__ __forceinline__ void unpack_tile(packing::TileRef from, SharedTile& tile) {
  const std::uint32_t lane = lane_id();
  const auto* body = reinterpret_cast<const uint4*>(from.body());
  const std::uint32_t header_word =
      __ldcg(reinterpret_cast<const std::uint32_t*>(from.header()) + lane % packing::kHeaderWords);
  LaneVectors vectors = {};
#pragma unroll
  for (std::uint32_t i = 0; i < 3 * kLaneVectors; ++i)
    vectors[i % kLaneVectors][i / kLaneVectors] = __ldcg(body + vector_index(0, i));

  const packing::Summary summary{__shfl_sync(kAllLanes, header_word, 0)};
  const std::uint32_t slot = __shfl_sync(kAllLanes, header_word, 1);
  const auto* spill =
      reinterpret_cast<const uint4*>(summary.spilled() ? from.spill(slot) : nullptr);
#pragma unroll
  for (std::uint32_t i = 0; i < kLaneVectors; ++i) {
    if (spill != nullptr) {
      vectors[i][3] = __ldcg(spill + vector_index(0, i));
    } else {
      change_quads(vectors[i], [&](packing::Quad& quad) { packing::unpack(quad, summary.base()); });
    }
#pragma unroll
    for (std::uint32_t quarter = 0; quarter < 4; ++quarter)
      tile.vectors[vector_index(quarter, i)] = vectors[i][quarter];
  }
  __syncwarp();
  if (spill != nullptr) return;
  // One lane writes all exceptions, since a damaged header may name a position twice.
  for (std::uint32_t i = 1; i <= min(summary.exceptions(), packing::kMaxExceptions); ++i) {
    const std::uint32_t word = __shfl_sync(kAllLanes, header_word, static_cast<int>(i));
    if (lane == 0) tile.values()[packing::position_of(word)] = static_cast<std::uint16_t>(word);
  }
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::gpu
