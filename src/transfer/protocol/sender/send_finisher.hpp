#pragma once

#include <optional>

#include "transfer/protocol/sender/chunk_sender.hpp"
#include "transfer/protocol/sender/inbound_links.hpp"
#include "transfer/protocol/sender/send_table.hpp"

namespace kvferry::detail {

/// Every way in which a flow or a whole send ends on the sender. Each method frees what the flow
/// held, and may finish the send and destroy its SendEntry.
class SendFinisher {
 public:
  SendFinisher(ProtocolState& state, SendTable& table, InboundLinks& links, ChunkSender& chunks)
      : state_(&state), table_(&table), links_(&links), chunks_(&chunks) {}

  /// Counts the flow's receiver as finished, without a message to it. Other receivers are still
  /// served, but the send will end with `error`. Does nothing if the flow has ended.
  void end_flow(FlowId id, const std::optional<Error>& error);
  /// Answers the flow's Done with Confirm, and ends the flow.
  void confirm_flow(FlowId id);
  /// Sends Abort and ends the flow. Does nothing if the flow has ended.
  void abort_flow(FlowId id, const Error& error);
  /// Aborts all flows of a send. The send finishes once its running kernels have ended.
  void abort_send(SendEntry& entry, const Error& cause);

 private:
  void erase_flow(FlowId id);

  ProtocolState* state_;
  SendTable* table_;
  InboundLinks* links_;
  ChunkSender* chunks_;
};

}  // namespace kvferry::detail
