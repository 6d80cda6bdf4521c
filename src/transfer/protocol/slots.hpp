// A slot holds the state of one chunk or kernel in flight. The slots bound how many there can be.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "transfer/protocol/events.hpp"

namespace kvferry::detail {

/// The chunks that each role may have in flight.
constexpr std::uint32_t kChunkSlots = 32;
/// The direct copies and checksums that each role may run at once. One alone can fill the GPU.
constexpr std::uint32_t kKernelSlots = 4;
/// A role's slots are numbered together, chunk slots first.
constexpr std::uint32_t kSlotsPerRole = kChunkSlots + kKernelSlots;

constexpr bool is_chunk_operation(OperationId operation) { return operation.slot < kChunkSlots; }

/// `Count` slots of one role, numbered from `First`. `Slot` must have a `stage` that can be `free`.
template <typename Slot, std::uint32_t First, std::uint32_t Count>
class SlotArray {
 public:
  explicit SlotArray(Role role) : role_(role) {}

  /// Null if all slots are in use.
  Slot* first_free() {
    const auto found = std::ranges::find(slots_, Slot::Stage::free, &Slot::stage);
    return found == slots_.end() ? nullptr : &*found;
  }
  [[nodiscard]] bool all_free() const {
    return std::ranges::count(slots_, Slot::Stage::free, &Slot::stage) == Count;
  }

  [[nodiscard]] OperationId operation_of(const Slot& slot) const {
    return {.role = role_, .slot = First + static_cast<std::uint32_t>(&slot - slots_.data())};
  }
  Slot& at(OperationId operation) { return slots_.at(operation.slot - First); }
  [[nodiscard]] const Slot& at(OperationId operation) const {
    return slots_.at(operation.slot - First);
  }

  auto begin() { return slots_.begin(); }
  auto end() { return slots_.end(); }
  [[nodiscard]] auto begin() const { return slots_.begin(); }
  [[nodiscard]] auto end() const { return slots_.end(); }

 private:
  Role role_;
  std::array<Slot, Count> slots_{};
};

template <typename Slot>
using ChunkSlots = SlotArray<Slot, 0, kChunkSlots>;
template <typename Slot>
using KernelSlots = SlotArray<Slot, kChunkSlots, kKernelSlots>;

/// Whether a link must wait for a slot because the link has its fair share already.
///
/// A stopped peer keeps its slots until the timeout. So a link gets one more only if it holds at
/// most twice what would then remain free.
template <typename Slot, typename Held>
bool exceeds_slot_quota(const ChunkSlots<Slot>& slots, const Held& held_by_link) {
  const auto free = std::ranges::count(slots, Slot::Stage::free, &Slot::stage);
  const auto held = std::ranges::count_if(slots, [&](const Slot& slot) {
    return slot.stage != Slot::Stage::free && held_by_link(slot);
  });
  return held > 0 && held + 2 > 2 * free;
}

/// The same rule for a slot with the region `wanted`, applied both to slots and to bytes.
template <typename Slot, typename Held>
bool exceeds_quota(const ChunkSlots<Slot>& slots, const Held& held_by_link,
                   const ArenaRegion& wanted, std::uint64_t free_bytes) {
  std::uint64_t held_bytes = 0;
  for (const Slot& slot : slots) {
    if (slot.stage != Slot::Stage::free && slot.region.bytes > 0 &&
        slot.region.memory == wanted.memory && held_by_link(slot))
      held_bytes += std::bit_ceil(slot.region.bytes);
  }
  return exceeds_slot_quota(slots, held_by_link) ||
         (held_bytes > 0 && held_bytes + 2 * std::bit_ceil(wanted.bytes) > 2 * free_bytes);
}

}  // namespace kvferry::detail
