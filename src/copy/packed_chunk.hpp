// How a chunk of a plan's linear order is packed for a lane. Pure.
#pragma once

#include <cstdint>
#include <optional>

#include "copy/packing.hpp"
#include "layout/plan.hpp"

namespace kvferry::detail::packing {

/// The layout to pack a chunk of the gather into, with as many spill slots as keep it smaller than
/// the chunk itself. Nothing if the chunk is too small, or too little of it is bf16.
std::optional<Layout> layout_to_send(const Plan& gather, Chunk chunk);

/// The layout of a chunk that has arrived as `packed_bytes`, if a packed chunk can have that size.
std::optional<Layout> layout_received(Chunk chunk, std::uint64_t packed_bytes);

}  // namespace kvferry::detail::packing
