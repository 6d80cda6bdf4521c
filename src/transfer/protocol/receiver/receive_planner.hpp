#pragma once

#include "transfer/protocol/receiver/outbound_links.hpp"
#include "transfer/protocol/receiver/receive_table.hpp"

namespace kvferry::detail {

/// Turns a receive's offers into a share of the cells for each flow, by election. Sources that are
/// not needed are released.
///
/// Both methods return true if they have planned the receive, so that its cells can start to move.
/// After false the receive may have failed, and may no longer exist.
class ReceivePlanner {
 public:
  ReceivePlanner(ProtocolState& state, OutboundLinks& links, ReceiveTable& table)
      : state_(&state), links_(&links), table_(&table) {}

  /// Gets the path for the flow's offer, and then tries to plan. If the offer's cache is still
  /// being mapped, call again after MapEnded. Throws if the offer is malformed.
  [[nodiscard]] bool open_offer(OpenReceive& receive, ReceiveFlow& flow);
  /// Plans if all sources have offered, or if the wait for stragglers is over and the offers so far
  /// cover the span.
  [[nodiscard]] bool try_to_plan(OpenReceive& receive);

 private:
  void assign_share(OpenReceive& receive, ReceiveFlow& flow, Share share);

  ProtocolState* state_;
  OutboundLinks* links_;
  ReceiveTable* table_;
};

}  // namespace kvferry::detail
