#pragma once

#include <cstdint>
#include <optional>

#include "copy/packing_backoff.hpp"
#include "transfer/protocol/sender/inbound_links.hpp"
#include "transfer/protocol/slots.hpp"

namespace kvferry::detail {

/// One chunk on the sender, from the start of its gather until the transport has finished with it.
struct SendSlot {
  enum class Stage : std::uint8_t { free, gathering, gathered, sending };

  Stage stage = Stage::free;
  FlowId flow;
  std::uint64_t index = 0;  ///< The chunk's number within its flow.
  ArenaRegion region{};
  LaneKind lane = LaneKind::tcp;
  bool granted = false;
  bool may_pack = false;
  std::uint64_t packed_size = 0;  ///< The bytes of the region to send, if the chunk is packed.
  SendEntry* entry = nullptr;     ///< Set while gathering, since a gather can outlive its flow.
};

/// The sender's side of the staged path: gathers the chunks that receivers pull into the arena, and
/// sends each chunk once it is granted. Ending a flow or a send is left to the caller.
class ChunkSender {
 public:
  ChunkSender(ProtocolState& state, InboundLinks& links) : state_(&state), links_(&links) {}

  /// These two throw if the peer broke the protocol.
  void on_pull(LinkId link, const message::Pull& pull);
  void on_grant(LinkId link, const message::Grant& grant);

  /// Starts as many gathers as there is room for, granted chunks first.
  void start_gathers();

  /// The send whose blocks `operation` is gathering, or null if `operation` sends a chunk.
  [[nodiscard]] SendEntry* gathering_from(OperationId operation) const {
    return slots_.at(operation).entry;
  }
  void gather_ended(const event::OperationEnded& ended);
  /// Returns the chunk's flow, which may have ended meanwhile.
  FlowId send_ended(OperationId operation);

  /// For a flow that is about to end: frees the chunks that wait for a grant. A chunk that is in an
  /// operation is freed when the operation ends.
  void discard_gathered(FlowId id);

  [[nodiscard]] bool idle() const { return slots_.all_free(); }

 private:
  TurnResult gather_granted(FlowId id);
  void gather_ahead(FlowId from);
  bool gather_next(FlowId id, SendFlow& flow);
  void send_chunk(SendSlot& slot);
  SendFlow* record_progress(FlowId id);
  void free_slot(SendSlot& slot);

  ProtocolState* state_;
  InboundLinks* links_;
  ChunkSlots<SendSlot> slots_{Role::sender};
  FairQueue queue_;  ///< Flows that have granted chunks left to gather.
  std::optional<FlowId> last_granted_;
  packing::Backoff packing_backoff_;
};

}  // namespace kvferry::detail
