// GPU memory through which a chunk passes from pinned memory into a cache.
//
// A kernel that reaches across the bus holds its SMs for as long as the bus takes. With a slot, DMA
// crosses the bus, and the kernel runs at the speed of the GPU's own memory. Gathers take no slot:
// beside a running model, a transfer took longer if they did.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/buffer.hpp"

namespace kvferry::detail {

/// One GPU's slots. It must outlive them, and is not thread-safe.
class BounceSlots {
 public:
  /// A smaller chunk does not repay the further call.
  static constexpr std::uint64_t kMinChunkBytes = 256U << 10U;
  static constexpr std::uint64_t kSlotBytes = 4U << 20U;
  static constexpr std::size_t kSlots = 8;

  struct Return {
    BounceSlots* owner;
    void operator()(std::byte* slot) const noexcept { owner->free_.push_back(slot); }
  };
  using Slot = std::unique_ptr<std::byte, Return>;

  /// It has no slots if the memory is full.
  explicit BounceSlots(Memory memory);

  static bool suit(std::uint64_t chunk_bytes) {
    return chunk_bytes >= kMinChunkBytes && chunk_bytes <= kSlotBytes;
  }
  /// Null if none is free.
  Slot take();

 private:
  Buffer memory_;
  std::vector<std::byte*> free_;
};

}  // namespace kvferry::detail
