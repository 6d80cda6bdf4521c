#include "copy/bounce_slots.hpp"

#include "kvferry/error.hpp"

namespace kvferry::detail {

BounceSlots::BounceSlots(Memory memory) {
  try {
    memory_ = Buffer(memory, kSlots * kSlotBytes);
  } catch (const Error&) {
    return;  // An engine may leave no room, and its transfers still work.
  }
  for (std::size_t i = 0; i < kSlots; ++i) free_.push_back(memory_.data() + i * kSlotBytes);
}

BounceSlots::Slot BounceSlots::take() {
  if (free_.empty()) return {nullptr, {this}};
  Slot slot(free_.back(), {this});
  free_.pop_back();
  return slot;
}

}  // namespace kvferry::detail
