#pragma once

#include <cstdint>
#include <vector>

#include "transfer/protocol/protocol_state.hpp"
#include "transfer/protocol/receiver.hpp"
#include "transfer/protocol/sender.hpp"

namespace kvferry::detail {

/// One agent's side of all its transfers, as a pure state machine: no I/O, no clock, no threads.
/// The same events at the same times give the same actions.
class Protocol {
 public:
  explicit Protocol(ProtocolOptions options) : ground_(std::move(options)) {}

  /// The actions are to be done in order, and are the caller's until the next call.
  std::vector<Action>& on(Event event, Time now);

  /// When the next Tick is due; never, if there is nothing to watch.
  [[nodiscard]] Time deadline() const { return ground_.next_tick; }
  /// No transfer is open and no operation is under way.
  [[nodiscard]] bool idle() const { return sender_.idle() && receiver_.idle(); }
  [[nodiscard]] const Credits& credits() const { return ground_.credits; }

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
  void handle(event::LinkLost& lost);
  void handle(event::MessageArrived& arrived);
  void handle(event::ChunkAnnounced& chunk);
  void handle(event::RouteFound& route);
  void handle(event::OperationEnded& ended);

  template <typename Step>
  void on_link(LinkId link, const Step& step);
  void drop(LinkId link, const Error& error, bool orderly = false);

  Ground ground_;
  Sender sender_{ground_};
  Receiver receiver_{ground_};
  bool closed_ = false;
};

}  // namespace kvferry::detail
