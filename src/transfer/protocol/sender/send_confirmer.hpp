#pragma once

#include <cstdint>

#include "transfer/protocol/sender/send_finisher.hpp"
#include "transfer/protocol/slots.hpp"

namespace kvferry::detail {

/// One running checksum of the sender's cells.
struct ChecksumSlot {
  enum class Stage : std::uint8_t { free, running };

  Stage stage = Stage::free;
  FlowId flow;
  SendEntry* entry = nullptr;  ///< Kept here, since a kernel can outlive its flow.
};

/// Answers a receiver's Done. If Done has a checksum, the confirmer first computes the checksum of
/// the same cells in the sender's cache, and aborts the flow if the two differ.
///
/// The answer waits until the whole send is ready, because the last `Handle::ready` may bring
/// `meta`, and the sender cannot know which cells a receiver reads last.
class SendConfirmer {
 public:
  SendConfirmer(ProtocolState& state, SendTable& table, InboundLinks& links, SendFinisher& finisher)
      : state_(&state), table_(&table), links_(&links), finisher_(&finisher) {}

  /// Throws if the peer broke the protocol.
  void on_done(LinkId link, const message::Done& done);
  /// Answers the Done messages that were waiting for the send to be ready. May destroy `entry`.
  void on_all_ready(const SendEntry& entry);

  /// Starts as many queued checksums as there are slots for.
  void start_checksums();
  void checksum_ended(const event::OperationEnded& ended);

  [[nodiscard]] bool idle() const { return slots_.all_free(); }

 private:
  void answer(FlowId id);
  TurnResult start_checksum(FlowId id);
  void compare(FlowId id, std::uint64_t at_source);

  ProtocolState* state_;
  SendTable* table_;
  InboundLinks* links_;
  SendFinisher* finisher_;
  KernelSlots<ChecksumSlot> slots_{Role::sender};
  FairQueue queue_;
};

}  // namespace kvferry::detail
