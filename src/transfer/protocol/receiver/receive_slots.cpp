#include "transfer/protocol/receiver/receive_slots.hpp"

namespace kvferry::detail {

bool ReceiveSlots::exceeds_link_quota(LinkId link, const Wave& wave, std::uint64_t index) const {
  const auto held = [&](const ReceiveSlot& slot) { return slot.flow.link == link; };
  if (lends_chunks(wave.lane)) return exceeds_slot_quota(slots_, held);
  const ArenaRegion wanted{.memory = wave.memory, .bytes = wave.chunk(index).size()};
  return exceeds_quota(slots_, held, wanted, credits_->free_bytes(Role::receiver, wave.memory));
}

ReceiveSlot* ReceiveSlots::acquire(FlowId flow, const Wave& wave, std::uint64_t index) {
  ReceiveSlot* slot = slots_.first_free();
  if (slot == nullptr) return nullptr;
  const auto region = lends_chunks(wave.lane) ? ArenaRegion{}
                                              : credits_->acquire(Role::receiver, wave.memory,
                                                                  wave.chunk(index).size());
  if (!region) return nullptr;
  *slot = {.stage = ReceiveSlot::Stage::granted,
           .flow = flow,
           .index = index,
           .region = *region,
           .wave = wave};
  return slot;
}

void ReceiveSlots::release(ReceiveSlot& slot) {
  if (!lends_chunks(slot.wave.lane)) credits_->release(slot.region);
  slot = {};
}

std::uint64_t ReceiveSlots::revoke_grants(TransferId transfer) {
  std::uint64_t bytes = 0;
  for (ReceiveSlot& slot : slots_) {
    if (slot.flow.transfer == transfer && slot.stage == ReceiveSlot::Stage::granted) {
      bytes += slot.region.bytes;
      release(slot);
    }
  }
  return bytes;
}

ReceiveSlot* ReceiveSlots::find_granted(FlowId flow, std::uint64_t index) {
  for (ReceiveSlot& slot : slots_) {
    if (slot.stage == ReceiveSlot::Stage::granted && slot.flow == flow && slot.index == index)
      return &slot;
  }
  return nullptr;
}

void ReceiveSlots::add_lenders(std::set<LinkId>& links) const {
  for (const ReceiveSlot& slot : slots_) {
    if (slot.borrowed != nullptr) links.insert(slot.flow.link);
  }
}

}  // namespace kvferry::detail
