#pragma once

#include <cstdint>
#include <optional>
#include <set>

#include "transfer/protocol/fair_queue.hpp"
#include "transfer/protocol/slots.hpp"
#include "transfer/protocol/wave.hpp"

namespace kvferry::detail {

/// One chunk on the receiver, from its Grant until its scatter has ended.
struct ReceiveSlot {
  enum class Stage : std::uint8_t { free, granted, reading, scattering };

  Stage stage = Stage::free;
  FlowId flow;
  std::uint64_t index = 0;   ///< The chunk's number within its flow.
  ArenaRegion region{};      ///< Empty if the lane lends its chunks.
  void* borrowed = nullptr;  ///< The announcement of a lent chunk, while it is scattered.
  Wave wave{};               ///< A copy, since the flow may go on to its next wave meanwhile.
  std::optional<packing::Layout> packed{};  ///< Set if the chunk has arrived packed.
};

/// The receiver's chunk slots. A slot and its arena region are acquired and released together.
class ReceiveSlots {
 public:
  explicit ReceiveSlots(Credits& credits) : credits_(&credits) {}

  /// Whether `link` holds too much already to get a region for chunk `index` of `wave`.
  [[nodiscard]] bool exceeds_link_quota(LinkId link, const Wave& wave, std::uint64_t index) const;
  /// A slot in the stage `granted`, or null if no slot or no region is free.
  ReceiveSlot* acquire(FlowId flow, const Wave& wave, std::uint64_t index);
  void release(ReceiveSlot& slot);
  /// Releases the transfer's slots whose read has not started, and returns the bytes of their
  /// regions. A running read still writes its region, so its slot stays in use until it ends.
  std::uint64_t revoke_grants(TransferId transfer);

  /// Null unless that chunk is granted and its read has not started.
  ReceiveSlot* find_granted(FlowId flow, std::uint64_t index);
  ReceiveSlot& at(OperationId operation) { return slots_.at(operation); }
  [[nodiscard]] OperationId operation_of(const ReceiveSlot& slot) const {
    return slots_.operation_of(slot);
  }
  /// Adds the links whose senders wait for a borrowed chunk to be released.
  void add_lenders(std::set<LinkId>& links) const;
  [[nodiscard]] bool all_free() const { return slots_.all_free(); }

 private:
  Credits* credits_;
  ChunkSlots<ReceiveSlot> slots_{Role::receiver};
};

}  // namespace kvferry::detail
