#include "transfer/protocol/receiver/receiver.hpp"

#include <algorithm>
#include <set>
#include <utility>
#include <variant>

namespace kvferry::detail {

void Receiver::start(event::Receive request) {
  if (const auto error = links_.check_peer_limit(request.sources)) {
    state_->emit(action::Finish{
        .id = request.id,
        .stats = {},
        .error = Error(error->code(), concat("receive of '", request.key, "': ", error->what()))});
    return;
  }
  OpenReceive& receive = table_.add(request.id);
  receive.flows.reserve(request.sources.size());
  for (std::string& address : request.sources) {
    ReceiveFlow& flow = receive.flows.emplace_back();
    flow.link = links_.find_or_connect(address);
    flow.address = std::move(address);
    flow.last_progress = state_->now;
    links_.at(flow.link).watchdog.transfer_started(state_->now);
    state_->send(
        flow.link,
        message::Ask{.transfer = request.id, .key = request.key, .receivers = request.receivers});
  }
  receive.request = std::move(request);
}

void Receiver::decline(const event::Decline& decline) {
  links_.send_to_sources(decline.sources,
                         message::Decline{.key = decline.key, .receivers = decline.receivers});
}

void Receiver::renew(const event::Renew& renew) {
  links_.send_to_sources(renew.sources, message::Renew{renew.key});
}

void Receiver::stream_reached(TransferId id) {
  if (OpenReceive* receive = table_.find(id)) {
    receive->request.ready = true;
    advance(*receive);
  }
}

void Receiver::cancel(TransferId id, const Error& cause) {
  OpenReceive* receive = table_.find(id);
  if (receive == nullptr) return;
  const auto slowest = std::ranges::min_element(receive->flows, {}, &ReceiveFlow::stage);
  const bool unoffered = slowest->stage == ReceiveFlow::Stage::asked;
  table_.fail(
      *receive, &*slowest,
      {cause.code(), concat(cause.what(), unoffered ? " before the source offered this key" : "")});
}

void Receiver::close(const Error& cause) {
  for (const TransferId id : table_.ids()) cancel(id, cause);
  for (const LinkId id : links_.ids()) {
    fail_link(id, cause, true);
    state_->disconnect(id, {ErrorCode::peer_lost, cause.what()});
  }
}

void Receiver::on_message(LinkId id, Message message) {
  OutboundLink* link = links_.find(id);
  if (link == nullptr) return;
  link->watchdog.on_message(message, state_->now);
  require(link->watchdog.greeted() != std::holds_alternative<message::Welcome>(message),
          "a link starts with one greeting");
  std::visit(
      [&](auto& body) {
        if constexpr (requires { this->on(id, body); }) {
          on(id, body);
        } else {
          fail(ErrorCode::invalid_argument, "only a receiver may say that");
        }
      },
      message);
}

void Receiver::on(LinkId id, message::Welcome& welcome) {
  links_.at(id).watchdog.on_greeting(*state_, welcome.timeout_ms);
}

void Receiver::on(LinkId id, message::Describe& describe) {
  links_.at(id).caches.add(std::move(describe));
}

void Receiver::on(LinkId id, message::Forget& forget) { links_.at(id).caches.remove(forget.cache); }

void Receiver::on(LinkId id, message::Offer& offer) {
  const auto [receive, flow] = table_.find_flow({.link = id, .transfer = offer.transfer});
  if (flow == nullptr) return;
  require(flow->stage == ReceiveFlow::Stage::asked, "a key is offered twice");
  validate(offer.ready);
  flow->stage = ReceiveFlow::Stage::offered;
  flow->last_progress = state_->now;
  flow->ready = std::move(offer.ready);
  flow->meta = std::move(offer.meta);
  flow->checksum = offer.checksum || state_->options.checksum;
  flow->offer = std::move(offer);
  if (planner_.open_offer(*receive, *flow)) advance(*receive);
}

void Receiver::on(LinkId id, message::Ready& ready) {
  const auto [receive, flow] = table_.find_flow({.link = id, .transfer = ready.transfer});
  if (flow == nullptr) return;
  require(flow->stage != ReceiveFlow::Stage::asked, "cells are ready before they are offered");
  validate(ready.more);
  flow->ready.merge(ready.more);
  if (!ready.meta.empty()) flow->meta = std::move(ready.meta);
  flow->may_have_new_cells = true;
  flow->last_progress = state_->now;
  if (flow->source && !unready_layer(flow->ready, *flow->source->span))
    state_->emit(action::WakeWaiter{ready.transfer});
  advance(*receive);
}

void Receiver::on(LinkId id, message::Confirm& confirm) {
  const auto [receive, flow] = table_.find_flow({.link = id, .transfer = confirm.transfer});
  if (flow == nullptr) return;
  require(flow->stage == ReceiveFlow::Stage::confirming, "it confirms before the last read");
  flow->stage = ReceiveFlow::Stage::ended;
  table_.finish_if_done(*receive);
}

void Receiver::on(LinkId id, message::Abort& abort) {
  const auto [receive, flow] = table_.find_flow({.link = id, .transfer = abort.transfer});
  if (flow == nullptr) return;
  flow->stage = ReceiveFlow::Stage::ended;
  table_.fail(*receive, flow, {abort.code, abort.reason});
}

void Receiver::on(LinkId id, message::Beat& beat) {
  for (const TransferId transfer : beat.transfers) {
    if (ReceiveFlow* flow = table_.find_flow({.link = id, .transfer = transfer}).flow)
      flow->last_progress = state_->now;
  }
}

void Receiver::map_ended(event::MapEnded result) {
  const LinkId id = result.link;
  OutboundLink* link = links_.find(id);
  if (link == nullptr) return;
  link->caches.record_mapping(std::move(result), state_->now);
  for (const TransferId transfer : table_.ids()) {
    const auto [receive, flow] = table_.find_flow({.link = id, .transfer = transfer});
    if (flow != nullptr && flow->offer && planner_.open_offer(*receive, *flow)) advance(*receive);
  }
}

void Receiver::lane_opened(event::LaneOpened opened) {
  const LinkId id = opened.route.link;
  if (!links_.record_lane(std::move(opened))) return;
  for (const TransferId transfer : table_.ids()) {
    if (OpenReceive* receive = table_.find_flow({.link = id, .transfer = transfer}).receive)
      advance(*receive);
  }
}

/// Queues each flow's ready cells on that flow's path. May destroy `receive`.
void Receiver::advance(OpenReceive& receive) {
  if (!receive.planned || receive.error) return;
  for (ReceiveFlow& flow : receive.flows) {
    if (flow.stage != ReceiveFlow::Stage::moving) continue;
    if (!flow.moving_directly() && !chunks_.find_lane(receive, flow)) continue;
    if (!receive.request.ready || !flow.may_have_new_cells) continue;
    if (flow.moving_directly()) {
      kernels_.queue_direct_copy(receive);
      continue;
    }
    try {
      chunks_.queue_wave(receive, flow);
    } catch (const Error& error) {
      table_.fail(receive, &flow, error);
      return;
    }
  }
  table_.finish_if_done(receive);
}

void Receiver::fail_link(LinkId id, const Error& error, bool orderly) {
  const OutboundLink* link = links_.find(id);
  if (link == nullptr) return;
  state_->emit(action::ReportLoss{
      .role = Role::receiver, .peer = link->address, .reason = error.what(), .orderly = orderly});
  links_.remove(id);
  for (const TransferId transfer : table_.ids()) {
    const auto [receive, flow] = table_.find_flow({.link = id, .transfer = transfer});
    if (flow == nullptr) continue;
    flow->stage = ReceiveFlow::Stage::ended;
    table_.fail(*receive, flow, error);
  }
}

void Receiver::operation_ended(const event::OperationEnded& ended) {
  OpenReceive* receive = is_chunk_operation(ended.operation) ? chunks_.operation_ended(ended)
                                                             : kernels_.kernel_ended(ended);
  if (receive != nullptr) advance(*receive);
}

void Receiver::start_queued_work() {
  kernels_.start_kernels();
  chunks_.grant_regions();
}

// Links are checked first, so that a silent peer fails all its receives at once. Otherwise each
// queued receive would reach the front of the queue and wait out a timeout of its own.
bool Receiver::tick() {
  std::set<LinkId> busy = table_.busy_links();
  slots_.add_lenders(busy);
  bool link_waits = false;
  for (const LinkId id : links_.ids()) {
    LinkWatchdog& watchdog = links_.at(id).watchdog;
    link_waits |= watchdog.waiting();
    if (const auto error = watchdog.check(*state_, busy.contains(id))) {
      fail_link(id, *error);
      state_->disconnect(id, *error);
    }
  }
  std::map<LinkId, message::Beat> beats;
  for (const TransferId id : table_.ids()) tick_receive(table_.at(id), beats);
  for (const LinkId id : links_.ids()) {
    if (links_.at(id).watchdog.beat_due()) state_->send(id, std::move(beats[id]));
  }
  return link_waits || !table_.empty();
}

/// Ends the wait for stragglers, times out stalled flows, and lists the active ones in `beats`.
void Receiver::tick_receive(OpenReceive& receive, std::map<LinkId, message::Beat>& beats) {
  const TransferId id = receive.request.id;
  const bool awaits_stragglers =
      !receive.planned && !receive.error && receive.straggler_deadline != kNever;
  if (awaits_stragglers && planner_.try_to_plan(receive)) advance(receive);
  if (table_.find(id) == nullptr) return;
  for (const ReceiveFlow& flow : receive.flows) {
    if (flow.stage == ReceiveFlow::Stage::ended) continue;
    if (!flow.waits_for_peer()) {
      beats[flow.link].transfers.push_back(id);
    } else if (flow.stage == ReceiveFlow::Stage::asked) {
      const Duration limit = std::max(state_->options.timeout, receive.request.wait_for_send);
      if (state_->now - flow.last_progress < limit) continue;
      table_.fail(receive, &flow,
                  {ErrorCode::timeout,
                   concat("the source did not send this key within ", seconds(limit), " s")});
      return;
    } else if (state_->stalled_since(flow.last_progress)) {
      table_.fail(receive, &flow, state_->timeout_error("the source made no progress"));
      return;
    }
  }
}

}  // namespace kvferry::detail
