#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "transfer/protocol/map_helpers.hpp"
#include "transfer/protocol/protocol_state.hpp"
#include "transfer/protocol/receiver/open_receive.hpp"
#include "transfer/protocol/receiver/receive_slots.hpp"

namespace kvferry::detail {

/// The receiver's open receives, and every way in which one ends. Emits a receive's Finish.
class ReceiveTable {
 public:
  /// A flow that has not ended and its receive, which has not failed. Otherwise both are null.
  struct LiveFlow {
    OpenReceive* receive = nullptr;
    ReceiveFlow* flow = nullptr;
  };

  ReceiveTable(ProtocolState& state, ReceiveSlots& slots) : state_(&state), slots_(&slots) {}

  OpenReceive& add(TransferId id);
  /// Finds a failed receive too, until its last kernel has ended.
  OpenReceive* find(TransferId id) { return find_in(receives_, id); }
  OpenReceive& at(TransferId id) { return receives_.at(id); }
  LiveFlow find_flow(FlowId id);
  [[nodiscard]] std::vector<TransferId> ids() const { return keys_of(receives_); }
  /// The links that carry a flow that has not ended.
  [[nodiscard]] std::set<LinkId> busy_links() const;
  [[nodiscard]] bool empty() const { return receives_.empty(); }

  /// Sends the flow's Done. Only the sender's Confirm then ends the flow with success.
  void request_confirmation(const OpenReceive& receive, ReceiveFlow& flow, std::uint64_t checksum);

  // Each of the following may finish the receive, and so destroy `receive`.

  /// Aborts all flows. The error names the source of `blamed`, if that is not null.
  void fail(OpenReceive& receive, const ReceiveFlow* blamed, const Error& error);
  /// Records the end of a kernel on the receive's blocks. Returns false if the receive has failed.
  bool kernel_ended(OpenReceive& receive, const std::optional<Error>& error);
  /// Finishes the receive if all its flows have ended and no kernel is running.
  void finish_if_done(OpenReceive& receive);

 private:
  ProtocolState* state_;
  ReceiveSlots* slots_;
  std::map<TransferId, OpenReceive> receives_;
};

}  // namespace kvferry::detail
