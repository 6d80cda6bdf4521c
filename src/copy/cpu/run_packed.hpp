// Runs parts of plans that pack or unpack, on one thread. The cells pass through a small buffer
// that stays in the CPU's cache. Call `publish_stores` afterwards.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "copy/packed_piece.hpp"
#include "layout/plan.hpp"

namespace kvferry::detail::cpu {

/// A packed chunk of a gather or a scatter.
struct PackedChunk {
  Chunk chunk;
  std::byte* buffer = nullptr;
  packing::Layout layout;
};

/// Gathers and packs `part` of a chunk. The part starts at a tile. For `spilled`, see `pack_tile`.
void pack_chunk(const Plan& gather, const PackedChunk& to, Chunk part, std::uint32_t& spilled);
void unpack_chunk(const Plan& scatter, const PackedChunk& from, Chunk part);

/// Packs or unpacks tiles [start, stop) of one layer of a piece. `spilled` has the pages' counts.
void run_tiles(const Plan& plan, const packing::PackedPiece& piece, std::uint32_t layer,
               std::uint32_t start, std::uint32_t stop, std::span<std::uint32_t> spilled);

}  // namespace kvferry::detail::cpu
