// Packs and unpacks one tile on the CPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "copy/packing.hpp"

namespace kvferry::detail::cpu {

/// A tile that is not packed.
struct alignas(64) PlainTile {
  std::array<std::uint32_t, packing::kTileBytes / sizeof(std::uint32_t)> words;
};

/// `spilled` counts the buffer's spilled tiles, over all threads. If it ends above the buffer's
/// slots, the buffer is incomplete. With `bypass_cache`, call `publish_stores` afterwards.
void pack_tile(const PlainTile& from, packing::TileRef to, std::uint32_t& spilled,
               bool bypass_cache);

/// Stays within the buffer, whatever the buffer holds.
void unpack_tile(packing::TileRef from, PlainTile& to);

/// Whether all headers in the buffer are ones that packing can produce.
bool has_valid_headers(const std::byte* buffer, packing::Layout layout);

}  // namespace kvferry::detail::cpu
