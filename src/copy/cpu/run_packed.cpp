#include "copy/cpu/run_packed.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <tuple>

#include "copy/cpu/pack_tile.hpp"
#include "copy/cpu/piece_walker.hpp"
#include "copy/cpu/run_plan.hpp"

namespace kvferry::detail::cpu {
namespace {

using packing::kTileBytes;
using packing::TileRef;

constexpr std::uint32_t kBufferTiles = 8;
using TileBuffer = std::array<PlainTile, kBufferTiles>;

std::byte* bytes_of(TileBuffer& buffer) { return reinterpret_cast<std::byte*>(buffer.data()); }

bool has_overflowed(std::uint32_t& spilled, packing::Layout layout) {
  return std::atomic_ref(spilled).load(std::memory_order_relaxed) > layout.spill_slots;
}

void pack_tiles(const TileBuffer& from, TileRef to, std::uint32_t count, std::uint32_t& spilled,
                bool bypass_cache) {
  for (std::uint32_t i = 0; i < count; ++i, ++to.index)
    pack_tile(from[i], to, spilled, bypass_cache);
}

void unpack_tiles(TileRef from, std::uint32_t count, TileBuffer& to) {
  for (std::uint32_t i = 0; i < count; ++i, ++from.index) unpack_tile(from, to[i]);
}

/// Calls `visit(bytes, first tile, tiles)` for each buffer's worth of `part`.
template <typename Visit>
void for_each_bufferful(const PackedChunk& packed, Chunk part, const Visit& visit) {
  for (std::uint64_t start = part.start; start < part.stop; start += sizeof(TileBuffer)) {
    const Chunk bytes{.start = start, .stop = std::min(part.stop, start + sizeof(TileBuffer))};
    visit(bytes,
          TileRef{.buffer = packed.buffer,
                  .layout = packed.layout,
                  .index = static_cast<std::uint32_t>((start - packed.chunk.start) / kTileBytes)},
          static_cast<std::uint32_t>((bytes.size() + kTileBytes - 1) / kTileBytes));
  }
}

/// Copies between the cache and `buffer`, which stands for the plan's addresses from `origin` on.
void copy_cells(const Plan& plan, const packing::PackedPiece& piece,
                const packing::TileCells& cells, TileBuffer& buffer) {
  const bool packs = piece.direction == packing::Direction::pack;
  const bool bypass = !packs && bypasses_cache(plan);
  const std::uint64_t buffer_shift = reinterpret_cast<std::uintptr_t>(&buffer) - cells.origin;
  const std::uint64_t from_shift = packs ? cells.cache_shift : buffer_shift;
  const std::uint64_t to_shift = packs ? buffer_shift : cells.cache_shift;
  const PlanView view = plan.view();
  std::ignore = PieceWalker(view, piece.head, PieceWalker::kRowGroupBytes, /*prefetch=*/false)
                    .for_each_run(cells.start, cells.stop, [&](StridedRuns runs) {
                      runs.next = reinterpret_cast<std::uintptr_t>(runs.from) + from_shift;
                      runs.from = reinterpret_cast<const std::byte*>(runs.next);
                      runs.to = reinterpret_cast<std::byte*>(
                          reinterpret_cast<std::uintptr_t>(runs.to) + to_shift);
                      copy_strided(runs, bypass);
                      return true;
                    });
}

}  // namespace

void pack_chunk(const Plan& gather, const PackedChunk& to, Chunk part, std::uint32_t& spilled) {
  TileBuffer buffer;
  for_each_bufferful(to, part, [&](Chunk bytes, TileRef first, std::uint32_t tiles) {
    if (has_overflowed(spilled, to.layout)) return;
    // The gather leaves out the padding between boxes, and the rest of a short tile.
    if (bytes.size() % kTileBytes != 0 || !gather.view().in_one_piece(bytes)) buffer = {};
    run_on_this_thread(gather, bytes, bytes_of(buffer));
    pack_tiles(buffer, first, tiles, spilled, /*bypass_cache=*/false);
  });
}

void unpack_chunk(const Plan& scatter, const PackedChunk& from, Chunk part) {
  TileBuffer buffer;
  for_each_bufferful(from, part, [&](Chunk bytes, TileRef first, std::uint32_t tiles) {
    unpack_tiles(first, tiles, buffer);
    run_on_this_thread(scatter, bytes, bytes_of(buffer));
  });
}

void run_tiles(const Plan& plan, const packing::PackedPiece& piece, std::uint32_t layer,
               std::uint32_t start, std::uint32_t stop, std::span<std::uint32_t> spilled) {
  TileBuffer buffer;
  for (std::uint32_t count = 0; start < stop; start += count) {
    const std::uint32_t per_head = piece.tiles_per_head.value;
    count = std::min({kBufferTiles, stop - start, per_head - start % per_head});
    const packing::TileCells cells = piece.locate(plan.view(), layer, start, count);
    if (cells.start == cells.stop) continue;
    if (piece.direction == packing::Direction::unpack) {
      unpack_tiles(cells.first_tile, count, buffer);
      copy_cells(plan, piece, cells, buffer);
    } else if (!has_overflowed(spilled[cells.counter], piece.layout)) {
      copy_cells(plan, piece, cells, buffer);
      pack_tiles(buffer, cells.first_tile, count, spilled[cells.counter], bypasses_cache(plan));
    }
  }
}

}  // namespace kvferry::detail::cpu
