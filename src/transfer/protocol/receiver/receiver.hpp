#pragma once

#include <map>

#include "transfer/protocol/receiver/chunk_receiver.hpp"
#include "transfer/protocol/receiver/outbound_links.hpp"
#include "transfer/protocol/receiver/receive_kernels.hpp"
#include "transfer/protocol/receiver/receive_planner.hpp"
#include "transfer/protocol/receiver/receive_slots.hpp"
#include "transfer/protocol/receiver/receive_table.hpp"

namespace kvferry::detail {

/// The half of the protocol that fills spans over outbound links. Receiver asks the sources,
/// records their messages and runs the timers. It passes everything else to its parts, each of
/// which uses only the parts that are declared before it.
class Receiver {
 public:
  explicit Receiver(ProtocolState& state) : state_(&state) {}
  ~Receiver() = default;
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;
  Receiver(Receiver&&) = delete;
  Receiver& operator=(Receiver&&) = delete;

  void start(event::Receive request);
  void decline(const event::Decline& decline);
  void renew(const event::Renew& renew);
  void stream_reached(TransferId id);
  void cancel(TransferId id, const Error& cause);
  void close(const Error& cause);

  /// These three throw if the peer broke the protocol.
  void on_message(LinkId id, Message message);
  void map_ended(event::MapEnded result);
  /// Returns whether the chunk is being read. If not, the caller must release it.
  bool chunk_announced(const event::ChunkAnnounced& chunk) {
    return chunks_.chunk_announced(chunk);
  }

  void lane_opened(event::LaneOpened opened);
  /// Forgets the link and fails the receives that use it. Disconnecting is left to the caller.
  void fail_link(LinkId id, const Error& error, bool orderly = false);
  void operation_ended(const event::OperationEnded& ended);

  /// Starts the direct copies and checksums, and grants the chunks, that there is room for.
  void start_queued_work();
  /// Runs the timers. Returns whether a link or a receive needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const { return table_.empty() && slots_.all_free() && kernels_.idle(); }

 private:
  void on(LinkId id, message::Welcome& welcome);
  void on(LinkId id, message::Describe& describe);
  void on(LinkId id, message::Forget& forget);
  void on(LinkId id, message::Offer& offer);
  void on(LinkId id, message::Ready& ready);
  void on(LinkId id, message::Confirm& confirm);
  void on(LinkId id, message::Abort& abort);
  void on(LinkId id, message::Beat& beat);

  void advance(OpenReceive& receive);
  void tick_receive(OpenReceive& receive, std::map<LinkId, message::Beat>& beats);

  ProtocolState* state_;
  OutboundLinks links_{*state_};
  ReceiveSlots slots_{state_->credits};
  ReceiveTable table_{*state_, slots_};
  ReceivePlanner planner_{*state_, links_, table_};
  ReceiveKernels kernels_{*state_, table_};
  ChunkReceiver chunks_{*state_, links_, slots_, table_, kernels_};
};

}  // namespace kvferry::detail
