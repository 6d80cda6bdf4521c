// One warp's work in a copy that packs: it gathers and packs a tile, or unpacks and scatters one.
#pragma once

#include <cstdint>

#include "copy/cuda/pack_tile.cuh"
#include "copy/cuda/plan_kernel.cuh"
#include "copy/packed_piece.hpp"

namespace kvferry::detail::gpu {

/// Like `copy_cells` in a third of the instructions, which is what lets few SMs fill the bus. It
/// takes only the usual case, and otherwise returns false: a whole tile of aligned, contiguous
/// rows.
template <packing::Direction kDirection>
__device__ __forceinline__ bool copy_usual_cells(const PlanView& plan, const Piece& piece,
                                                 const packing::TileCells& cells,
                                                 SharedTile& tile) {
  constexpr bool kPacks = kDirection == packing::Direction::pack;
  const Divider row_bytes = piece.row_bytes;
  std::uint32_t first_offset = cells.start;
  const std::uint32_t first_row = row_bytes.split(first_offset);
  const std::uint32_t more_rows = row_bytes.quotient(first_offset + packing::kTileBytes - 1);
  if (piece.word_bytes != sizeof(uint4) || piece.axes != 0 || more_rows >= kWarpSize ||
      cells.stop - cells.start != packing::kTileBytes) {
    return false;
  }
  const AddressPair own_row = plan.locate(piece, first_row + min(lane_id(), more_rows));
  const std::uint64_t row_start =
      (kPacks ? own_row.source : own_row.destination) + cells.cache_shift;
  uint4 vectors[4 * kLaneVectors];  // NOLINT(*-avoid-c-arrays)
#pragma unroll
  for (std::uint32_t i = 0; i < 4 * kLaneVectors; ++i) {
    std::uint32_t offset = first_offset + vector_index(0, i) * std::uint32_t{sizeof(uint4)};
    const auto row = static_cast<int>(row_bytes.split(offset));
    auto* in_cache = reinterpret_cast<uint4*>(__shfl_sync(kAllLanes, row_start, row) + offset);
    if constexpr (kPacks) {
      vectors[i] = __ldcg(in_cache);
    } else {
      __stcg(in_cache, tile.vectors[vector_index(0, i)]);
    }
  }
#pragma unroll
  for (std::uint32_t i = 0; kPacks && i < 4 * kLaneVectors; ++i)
    tile.vectors[vector_index(0, i)] = vectors[i];
  return true;
}

/// Copies the bytes of `cells` between the cache and the warp's tile.
template <packing::Direction kDirection>
__device__ __forceinline__ void copy_cells(const PlanView& plan, const Piece& piece,
                                           const packing::TileCells& cells, SharedTile& tile) {
  if (copy_usual_cells<kDirection>(plan, piece, cells, tile)) return;
  using Tiling = TileShape<kWarpSize, 2, 1>;
  with_word(piece.word_bytes, [&]<typename Word>(Word) {
    const auto in_tile = [&](std::uint64_t address) -> Word& {
      return *reinterpret_cast<Word*>(tile.bytes() +
                                      static_cast<std::uint32_t>(address - cells.origin));
    };
    const auto in_cache = [&](std::uint64_t address) {
      return reinterpret_cast<Word*>(address + cells.cache_shift);
    };
#pragma unroll 1
    for (std::uint32_t start = cells.start; start < cells.stop;
         start += Tiling::kLoads * kWarpSize * std::uint32_t{sizeof(Word)}) {
      if constexpr (kDirection == packing::Direction::pack) {
        visit_words<Tiling, Word>(
            plan, piece, start, cells.stop,
            [&](AddressPair word) { return __ldcg(in_cache(word.source)); },
            [&](AddressPair word, Word value) { in_tile(word.destination) = value; });
      } else {
        visit_words<Tiling, Word>(
            plan, piece, start, cells.stop, [&](AddressPair word) { return in_tile(word.source); },
            [&](AddressPair word, Word value) { __stcg(in_cache(word.destination), value); });
      }
    }
  });
}

/// Packs or unpacks `packed`, with `copy()` as the gather or the scatter. Once the buffer has
/// overflowed, its other tiles are skipped.
template <packing::Direction kDirection, typename Copy>
__device__ __forceinline__ void move_tile(packing::TileRef packed, std::uint32_t* spilled,
                                          SharedTile& tile, const Copy& copy) {
  __syncwarp();
  if constexpr (kDirection == packing::Direction::pack) {
    if (__shfl_sync(kAllLanes, __ldcg(spilled), 0) > packed.layout.spill_slots) return;
    copy();
    __syncwarp();
    pack_tile(tile, packed, spilled);
  } else {
    unpack_tile(packed, tile);
    __syncwarp();
    copy();
  }
}

/// Moves tile `number` of one layer of a piece. `spilled` has the pages' counters.
template <packing::Direction kDirection>
__device__ __forceinline__ void move_page_tile(const PlanView& plan,
                                               const packing::PackedPiece& piece,
                                               std::uint32_t layer, std::uint32_t number,
                                               std::uint32_t* spilled, SharedTile& tile) {
  const packing::TileCells cells = piece.locate(plan, layer, number);
  if (cells.start == cells.stop) return;
  move_tile<kDirection>(cells.first_tile, spilled + cells.counter, tile,
                        [&] { copy_cells<kDirection>(plan, piece.head, cells, tile); });
}

/// Moves one tile of a chunk. The plan has no linear buffer, so the addresses of its linear side
/// are positions in the linear order.
template <packing::Direction kDirection>
__device__ __forceinline__ void move_chunk_tile(const PlanView& plan, Chunk chunk,
                                                packing::TileRef packed, std::uint32_t* spilled,
                                                SharedTile& tile) {
  const std::uint64_t origin = chunk.start + std::uint64_t{packed.index} * packing::kTileBytes;
  const Chunk whole{.start = origin, .stop = origin + packing::kTileBytes};
  move_tile<kDirection>(packed, spilled, tile, [&] {
    // The gather leaves out the padding between boxes, and the rest of a short tile.
    if (kDirection == packing::Direction::pack &&
        (whole.stop > chunk.stop || !plan.in_one_piece(whole))) {
      for (std::uint32_t i = 0; i < 4 * kLaneVectors; ++i) tile.vectors[vector_index(0, i)] = {};
      __syncwarp();
    }
    plan.for_each_piece(
        {.start = origin, .stop = whole.stop < chunk.stop ? whole.stop : chunk.stop},
        [&](const Piece& piece, std::uint32_t start, std::uint32_t stop) {
          packing::TileCells cells;
          cells.start = start;
          cells.stop = stop;
          cells.origin = origin;
          copy_cells<kDirection>(plan, piece, cells, tile);
        });
  });
}

}  // namespace kvferry::detail::gpu
