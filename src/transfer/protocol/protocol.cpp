#include "transfer/protocol/protocol.hpp"

#include <algorithm>

namespace kvferry::detail {
namespace {

// A tick visits every transfer and link, so deadlines that lie close together share one tick.
constexpr Duration kMinTickInterval = std::chrono::milliseconds(2);

Error closed_error() { return {ErrorCode::cancelled, "the agent was closed"}; }

}  // namespace

std::vector<ProtocolAction>& Protocol::on(ProtocolEvent event, Time now) {
  state_.actions.clear();
  state_.now = now;
  std::visit([this](auto& body) { handle(body); }, event);
  if (!std::holds_alternative<event::Tick>(event)) state_.tick_by(now + state_.beat_interval);
  // Either half may have freed a region that the other waits for.
  sender_.start_queued_work();
  receiver_.start_queued_work();
  return state_.actions;
}

void Protocol::handle(event::Tick& /*tick*/) {
  state_.next_tick = kNever;
  state_.reset_beat_interval();
  const bool sending = sender_.tick();
  const bool receiving = receiver_.tick();
  if (sending || receiving) state_.tick_by(state_.now + state_.beat_interval);
  state_.next_tick = std::max(state_.next_tick, state_.now + kMinTickInterval);
}

void Protocol::handle(event::Cancel& cancel) {
  sender_.cancel(cancel.id, cancel.cause);
  receiver_.cancel(cancel.id, cancel.cause);
}

void Protocol::handle(event::Close& /*close*/) {
  closed_ = true;
  sender_.close(closed_error());
  receiver_.close(closed_error());
}

void Protocol::handle(event::LinkAccepted& accepted) {
  if (closed_) {
    state_.disconnect(accepted.link, {ErrorCode::peer_lost, closed_error().what()});
  } else {
    sender_.accept(accepted.link, std::move(accepted.peer));
  }
}

void Protocol::handle(event::MessageArrived& arrived) {
  const LinkId link = arrived.link;
  guard_link(link, [&] {
    Message message = decode(arrived.bytes);
    if (const auto* goodbye = std::get_if<message::Goodbye>(&message)) {
      fail_link(link, {goodbye->code, "the peer hung up: " + goodbye->reason},
                goodbye->reason == closed_error().what());
      state_.emit(action::Disconnect{.link = link, .linger = false});
    } else if (is_inbound(link)) {
      sender_.on_message(link, message);
    } else {
      receiver_.on_message(link, std::move(message));
    }
  });
}

void Protocol::handle(event::ChunkAnnounced& chunk) {
  bool read = false;
  guard_link(chunk.link, [&] {
    require(!is_inbound(chunk.link), "only a sender may send chunks");
    read = receiver_.chunk_announced(chunk);
  });
  if (!read) state_.emit(action::ReleaseChunk{chunk.announcement});
}

void Protocol::handle(event::MapEnded& result) {
  guard_link(result.link, [&] { receiver_.map_ended(std::move(result)); });
}

void Protocol::handle(event::OperationEnded& ended) {
  if (ended.operation.role == Role::sender) {
    sender_.operation_ended(ended);
  } else {
    receiver_.operation_ended(ended);
  }
}

/// Runs a step that acts on a peer's input. If the step throws, only that peer's link is closed.
template <typename Step>
void Protocol::guard_link(LinkId link, const Step& step) {
  try {
    step();
  } catch (const Error& cause) {
    const Error error = cause.code() == ErrorCode::mismatch ? cause : broken_protocol(cause);
    fail_link(link, error);
    state_.disconnect(link, error);
  }
}

void Protocol::fail_link(LinkId link, const Error& error, bool orderly) {
  if (is_inbound(link)) {
    sender_.fail_link(link, error, orderly);
  } else {
    receiver_.fail_link(link, error, orderly);
  }
}

}  // namespace kvferry::detail
