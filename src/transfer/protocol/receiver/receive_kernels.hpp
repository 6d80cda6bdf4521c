#pragma once

#include <cstdint>

#include "transfer/protocol/receiver/receive_table.hpp"
#include "transfer/protocol/slots.hpp"

namespace kvferry::detail {

/// One running direct copy or checksum on the receiver.
struct ReceiveKernelSlot {
  enum class Stage : std::uint8_t { free, copying, checksumming };

  Stage stage = Stage::free;
  FlowId flow;
};

/// Runs the receiver's kernels that need no arena region: the copies of the direct path, and the
/// checksums of both paths. The two kinds share one queue and one set of slots.
class ReceiveKernels {
 public:
  ReceiveKernels(ProtocolState& state, ReceiveTable& table) : state_(&state), table_(&table) {}

  /// Queues one copy from all the receive's direct sources, unless one is queued or running.
  void queue_direct_copy(OpenReceive& receive);
  /// If the flow's whole share has been read, queues its checksum, or sends Done if it needs none.
  void finish_reading(const OpenReceive& receive, ReceiveFlow& flow);

  /// Starts as many queued kernels as there are slots for.
  void start_kernels();
  /// Returns the kernel's receive, which the caller must advance, or null if that has failed.
  [[nodiscard]] OpenReceive* kernel_ended(const event::OperationEnded& ended);

  [[nodiscard]] bool idle() const { return slots_.all_free(); }

 private:
  /// A direct copy serves several flows, so it is queued under an id that no link has.
  static constexpr LinkId kDirectCopy = 0;

  TurnResult start_kernel(FlowId id);
  void start_direct_copy(OpenReceive& receive, ReceiveKernelSlot& slot);
  void start_checksum(OpenReceive& receive, const ReceiveFlow& flow, ReceiveKernelSlot& slot);

  ProtocolState* state_;
  ReceiveTable* table_;
  KernelSlots<ReceiveKernelSlot> slots_{Role::receiver};
  FairQueue queue_;
};

}  // namespace kvferry::detail
