#pragma once

#include <cstdint>
#include <vector>

#include "transfer/protocol/protocol_state.hpp"
#include "transfer/protocol/receiver/receiver.hpp"
#include "transfer/protocol/sender/sender.hpp"

namespace kvferry::detail {

/// One agent's side of all its transfers, as a pure state machine: no I/O, no clock, no threads.
/// The same events at the same times give the same actions.
class Protocol {
 public:
  explicit Protocol(const ProtocolOptions& options) : state_(options) {}

  /// Handles one event. The caller must perform the returned actions in order, and may modify them
  /// until the next call.
  std::vector<ProtocolAction>& on(ProtocolEvent event, Time now);

  /// When the next Tick is due, or kNever if no timer is running.
  [[nodiscard]] Time deadline() const { return state_.next_tick; }
  /// Whether no transfer is open and no operation is under way.
  [[nodiscard]] bool idle() const { return sender_.idle() && receiver_.idle(); }
  [[nodiscard]] const Credits& credits() const { return state_.credits; }

 private:
  void handle(event::Tick& tick);
  void handle(event::Send& send) { sender_.start(std::move(send)); }
  void handle(event::Receive& receive) { receiver_.start(std::move(receive)); }
  void handle(event::Decline& decline) { receiver_.decline(decline); }
  void handle(event::Renew& renew) { receiver_.renew(renew); }
  void handle(event::Recall& recall) { sender_.recall(recall.key); }
  void handle(event::Ready& ready) { sender_.make_ready(std::move(ready)); }
  void handle(event::StreamReached& reached) { receiver_.stream_reached(reached.id); }
  void handle(event::Cancel& cancel);
  void handle(event::Close& close);
  void handle(event::LinkAccepted& accepted);
  void handle(event::LinkLost& lost) { fail_link(lost.link, lost.cause); }
  void handle(event::MessageArrived& arrived);
  void handle(event::ChunkAnnounced& chunk);
  void handle(event::MapEnded& result);
  void handle(event::LaneOpened& opened) { receiver_.lane_opened(std::move(opened)); }
  void handle(event::OperationEnded& ended);

  template <typename Step>
  void guard_link(LinkId link, const Step& step);
  void fail_link(LinkId link, const Error& error, bool orderly = false);

  ProtocolState state_;
  Sender sender_{state_};
  Receiver receiver_{state_};
  bool closed_ = false;
};

}  // namespace kvferry::detail
