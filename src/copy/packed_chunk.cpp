#include "copy/packed_chunk.hpp"

namespace kvferry::detail::packing {
namespace {

/// The last tile is filled up with zeros.
Layout without_spills(Chunk chunk) {
  return {.tiles = static_cast<std::uint32_t>((chunk.size() + kTileBytes - 1) / kTileBytes)};
}

}  // namespace

std::optional<Layout> layout_to_send(const Plan& gather, Chunk chunk) {
  std::uint64_t bf16_bytes = 0;
  gather.view().for_each_piece(chunk,
                               [&](const Piece& piece, std::uint32_t start, std::uint32_t stop) {
                                 if (piece.is_bf16) bf16_bytes += stop - start;
                               });
  Layout layout = without_spills(chunk);
  // One slot must fit, since the zeros of a short last tile spill it.
  if (2 * bf16_bytes < chunk.size() || layout.spill_at(1) >= chunk.size()) return std::nullopt;
  layout.spill_slots =
      static_cast<std::uint32_t>((chunk.size() - 1 - layout.bytes()) / kQuarterBytes);
  return layout;
}

std::optional<Layout> layout_received(Chunk chunk, std::uint64_t packed_bytes) {
  Layout layout = without_spills(chunk);
  if (packed_bytes < layout.bytes() || packed_bytes >= chunk.size()) return std::nullopt;
  layout.spill_slots = static_cast<std::uint32_t>((packed_bytes - layout.bytes()) / kQuarterBytes);
  return layout.bytes() == packed_bytes ? std::optional(layout) : std::nullopt;
}

}  // namespace kvferry::detail::packing
