#pragma once

#include <optional>

#include "transfer/protocol/receiver/outbound_links.hpp"
#include "transfer/protocol/receiver/receive_kernels.hpp"
#include "transfer/protocol/receiver/receive_slots.hpp"
#include "transfer/protocol/receiver/receive_table.hpp"

namespace kvferry::detail {

/// The receiver's side of the staged path: pulls each wave, grants a slot for each of its chunks,
/// reads the chunk once the sender announces it, and scatters it into the cache. A chunk that its
/// lane lends is not read, but scattered straight from the sender's arena.
class ChunkReceiver {
 public:
  ChunkReceiver(ProtocolState& state, OutboundLinks& links, ReceiveSlots& slots,
                ReceiveTable& table, ReceiveKernels& kernels)
      : state_(&state), links_(&links), slots_(&slots), table_(&table), kernels_(&kernels) {}

  /// Returns whether the flow's lane is known. If not, it is being chosen.
  bool find_lane(OpenReceive& receive, ReceiveFlow& flow);
  /// Pulls the flow's ready cells and queues their chunks, unless the last wave is still queued.
  /// Throws if the scatter cannot be planned.
  void queue_wave(OpenReceive& receive, ReceiveFlow& flow);
  /// Grants as many queued chunks as there is room for.
  void grant_regions();

  /// Starts the chunk's read, or returns false if its flow has ended. Throws if the peer broke the
  /// protocol.
  bool chunk_announced(const event::ChunkAnnounced& chunk);
  /// Handles the end of a read or a scatter. Returns a receive that the caller must advance, or
  /// null.
  [[nodiscard]] OpenReceive* operation_ended(const event::OperationEnded& ended);

 private:
  bool pull(OpenReceive& receive, ReceiveFlow& flow);
  TurnResult grant_next(FlowId id);
  void read_ended(ReceiveSlot& slot, const std::optional<Error>& error);
  void scatter(ReceiveSlot& slot, OpenReceive& receive, ReceiveFlow& flow);
  OpenReceive* scatter_ended(ReceiveSlot& slot, const std::optional<Error>& error);
  void free_slot(ReceiveSlot& slot);

  ProtocolState* state_;
  OutboundLinks* links_;
  ReceiveSlots* slots_;
  ReceiveTable* table_;
  ReceiveKernels* kernels_;
  FairQueue queue_;  ///< Flows that have chunks left to grant.
};

}  // namespace kvferry::detail
