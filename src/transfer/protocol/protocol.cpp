#include "transfer/protocol/protocol.hpp"

#include <algorithm>

namespace kvferry::detail {
namespace {

// A tick looks at everything, so many deadlines close together share one.
constexpr Duration kShortestTick = std::chrono::milliseconds(2);

Error closing() { return {ErrorCode::cancelled, "the agent was closed"}; }

}  // namespace

std::vector<Action>& Protocol::on(Event event, Time now) {
  ground_.actions.clear();
  ground_.now = now;
  std::visit([this](auto& body) { handle(body); }, event);
  if (!std::holds_alternative<event::Tick>(event)) ground_.tick_by(now + ground_.beat_interval);
  // Either half may have freed a region that the other waits for.
  sender_.pump();
  receiver_.pump();
  return ground_.actions;
}

void Protocol::handle(event::Tick& /*tick*/) {
  ground_.next_tick = kNever;
  ground_.reset_pace();
  const bool sending = sender_.tick();
  const bool receiving = receiver_.tick();
  if (sending || receiving) ground_.tick_by(ground_.now + ground_.beat_interval);
  ground_.next_tick = std::max(ground_.next_tick, ground_.now + kShortestTick);
}

void Protocol::handle(event::Cancel& cancel) {
  sender_.cancel(cancel.id, cancel.cause);
  receiver_.cancel(cancel.id, cancel.cause);
}

void Protocol::handle(event::Close& /*close*/) {
  closed_ = true;
  sender_.close(closing());
  receiver_.close(closing());
}

void Protocol::handle(event::LinkAccepted& accepted) {
  if (closed_) {
    ground_.hang_up(accepted.link, {ErrorCode::peer_lost, closing().what()});
  } else {
    sender_.accept(accepted.link, std::move(accepted.peer));
  }
}

void Protocol::handle(event::LinkLost& lost) {
  drop(lost.link,
       {ErrorCode::peer_lost, "the peer is gone or cannot be reached (" + lost.reason + ")"});
}

void Protocol::handle(event::MessageArrived& arrived) {
  const LinkId link = arrived.link;
  on_link(link, [&] {
    Message message = decode(arrived.bytes);
    if (const auto* goodbye = std::get_if<message::Goodbye>(&message)) {
      drop(link, {goodbye->code, "the peer hung up: " + goodbye->reason},
           goodbye->reason == closing().what());
      ground_.act(action::Disconnect{.link = link, .linger = false});
    } else if (is_inbound(link)) {
      sender_.hear(link, std::move(message));
    } else {
      receiver_.hear(link, std::move(message));
    }
  });
}

void Protocol::handle(event::ChunkAnnounced& chunk) {
  bool read = false;
  on_link(chunk.link, [&] {
    require(!is_inbound(chunk.link), "only a sender may send chunks");
    read = receiver_.chunk_announced(chunk);
  });
  if (!read) ground_.act(action::DropChunk{chunk.announcement});
}

void Protocol::handle(event::RouteFound& route) {
  on_link(route.link, [&] { receiver_.route_found(std::move(route)); });
}

void Protocol::handle(event::OperationEnded& ended) {
  if (ended.operation.role == Role::sender) {
    sender_.operation_ended(ended);
  } else {
    receiver_.operation_ended(ended);
  }
}

/// Runs a step that acts on what a peer said. If that is wrong, it costs the link and no more.
template <typename Step>
void Protocol::on_link(LinkId link, const Step& step) {
  try {
    step();
  } catch (const Error& cause) {
    const Error error =
        cause.code() == ErrorCode::mismatch
            ? cause
            : Error(ErrorCode::peer_lost, concat("the protocol was broken: ", cause.what()));
    drop(link, error);
    ground_.hang_up(link, error);
  }
}

void Protocol::drop(LinkId link, const Error& error, bool orderly) {
  if (is_inbound(link)) {
    sender_.drop(link, error, orderly);
  } else {
    receiver_.drop(link, error, orderly);
  }
}

}  // namespace kvferry::detail
