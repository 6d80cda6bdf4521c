#include "transfer/protocol/receiver.hpp"

#include <algorithm>
#include <set>

namespace kvferry::detail {
namespace {

// Waiting for every offer spreads the load, but a slow rank whose cells others hold too must not
// hold up the request.
constexpr Duration kStragglerWait = std::chrono::milliseconds(100);

}  // namespace

void Receiver::start(event::Receive receive) {
  if (const auto error = check_peers(receive.sources)) {
    state_->emit(action::Finish{
        .id = receive.id,
        .stats = {},
        .error = Error(error->code(), concat("receive of '", receive.key, "': ", error->what()))});
    return;
  }
  OpenReceive& transfer = transfers_[receive.id];
  transfer.tally = StatsBuilder(state_->now);
  transfer.flows.reserve(receive.sources.size());
  for (std::string& address : receive.sources) {
    ReceiveFlow& flow = transfer.flows.emplace_back();
    flow.link = link_to(address);
    flow.address = std::move(address);
    flow.last_progress = state_->now;
    links_.at(flow.link).watchdog.transfer_started(state_->now);
    state_->send(
        flow.link,
        message::Ask{.transfer = receive.id, .key = receive.key, .receivers = receive.receivers});
  }
  transfer.receive = std::move(receive);
}

void Receiver::decline(const event::Decline& decline) {
  send_to_sources(decline.sources,
                  message::Decline{.key = decline.key, .receivers = decline.receivers});
}

void Receiver::renew(const event::Renew& renew) {
  send_to_sources(renew.sources, message::Renew{renew.key});
}

/// Sends a message that belongs to no transfer, so a source that cannot be reached is only logged.
void Receiver::send_to_sources(const std::vector<std::string>& sources, const Message& message) {
  for (const std::string& address : sources) {
    if (const auto error = check_peers({address})) {
      state_->emit(
          action::ReportLoss{.role = Role::receiver, .peer = address, .reason = error->what()});
    } else {
      state_->send(link_to(address), message);
    }
  }
}

void Receiver::stream_reached(TransferId id) {
  if (OpenReceive* transfer = find_in(transfers_, id)) {
    transfer->receive.ready = true;
    advance(*transfer);
  }
}

void Receiver::cancel(TransferId id, const Error& cause) {
  OpenReceive* transfer = find_in(transfers_, id);
  if (transfer == nullptr) return;
  const auto slowest = std::ranges::min_element(transfer->flows, {}, &ReceiveFlow::stage);
  const bool silent = slowest->stage == ReceiveFlow::Stage::asked;
  fail(*transfer, &*slowest,
       {cause.code(), concat(cause.what(), silent ? " before the source offered this key" : "")});
}

void Receiver::close(const Error& cause) {
  for (const TransferId id : keys_of(transfers_)) cancel(id, cause);
  for (const LinkId link : keys_of(links_)) {
    fail_link(link, cause, true);
    state_->disconnect(link, {ErrorCode::peer_lost, cause.what()});
  }
}

std::optional<Error> Receiver::check_peers(const std::vector<std::string>& sources) const {
  std::size_t peers = links_.size();
  for (const std::string& address : sources) peers += by_address_.contains(address) ? 0U : 1U;
  if (peers <= state_->options.max_peers) return std::nullopt;
  return Error(ErrorCode::invalid_argument,
               concat("this agent would read from ", peers, " peers; the limit is ",
                      state_->options.max_peers));
}

LinkId Receiver::link_to(const std::string& address) {
  if (const LinkId* known = find_in(by_address_, address)) return *known;
  const LinkId id = by_address_[address] = ++last_link_;
  links_[id].address = address;
  links_[id].watchdog = LinkWatchdog(state_->now);
  state_->emit(action::Connect{.link = id, .address = address});
  state_->send(id, message::Hello{.secret = state_->options.secret,
                                  .timeout_ms = state_->timeout_ms(),
                                  .nixl = state_->options.nixl});
  return id;
}

Receiver::Found Receiver::find(FlowId id) {
  OpenReceive* transfer = find_in(transfers_, id.transfer);
  if (transfer == nullptr || transfer->error) return {};
  const auto flow = std::ranges::find(transfer->flows, id.link, &ReceiveFlow::link);
  if (flow == transfer->flows.end() || flow->stage == ReceiveFlow::Stage::ended) return {};
  return {.transfer = transfer, .flow = &*flow};
}

void Receiver::on_message(LinkId link, Message message) {
  OutboundLink* from = find_in(links_, link);
  if (from == nullptr) return;
  from->watchdog.on_message(message, state_->now);
  require(from->watchdog.greeted() != std::holds_alternative<message::Welcome>(message),
          "a link starts with one greeting");
  std::visit(
      [&](auto& body) {
        if constexpr (requires { this->on(link, *from, body); }) {
          on(link, *from, body);
        } else {
          detail::fail(ErrorCode::invalid_argument, "only a receiver may say that");
        }
      },
      message);
}

void Receiver::on(LinkId /*id*/, OutboundLink& link, message::Welcome& welcome) {
  link.watchdog.greet(*state_, welcome.timeout_ms);
}

void Receiver::on(LinkId /*id*/, OutboundLink& link, message::Describe& describe) {
  link.caches.learn(std::move(describe));
}

void Receiver::on(LinkId /*id*/, OutboundLink& link, message::Forget& forget) {
  link.caches.forget(forget.cache);
}

void Receiver::on(LinkId id, OutboundLink& /*link*/, message::Offer& offer) {
  const auto [transfer, flow] = find({.link = id, .transfer = offer.transfer});
  if (flow == nullptr) return;
  require(flow->stage == ReceiveFlow::Stage::asked, "a key is offered twice");
  validate(offer.ready);
  flow->stage = ReceiveFlow::Stage::offered;
  flow->last_progress = state_->now;
  flow->ready = std::move(offer.ready);
  flow->meta = std::move(offer.meta);
  flow->checksum = offer.checksum || state_->options.checksum;
  flow->offer = std::move(offer);
  open_offer(*transfer, *flow);
}

void Receiver::on(LinkId id, OutboundLink& /*link*/, message::Ready& ready) {
  const auto [transfer, flow] = find({.link = id, .transfer = ready.transfer});
  if (flow == nullptr) return;
  require(flow->stage != ReceiveFlow::Stage::asked, "cells are ready before they are offered");
  validate(ready.more);
  flow->ready.merge(ready.more);
  if (!ready.meta.empty()) flow->meta = std::move(ready.meta);
  flow->newly_ready_cells = true;
  flow->last_progress = state_->now;
  if (flow->source && !unready_layer(flow->ready, *flow->source->span))
    state_->emit(action::WakeWaiter{ready.transfer});
  advance(*transfer);
}

void Receiver::on(LinkId id, OutboundLink& /*link*/, message::Confirm& confirm) {
  const auto [transfer, flow] = find({.link = id, .transfer = confirm.transfer});
  if (flow == nullptr) return;
  require(flow->stage == ReceiveFlow::Stage::confirming, "it confirms before the last read");
  flow->stage = ReceiveFlow::Stage::ended;
  finish_if_done(*transfer);
}

void Receiver::on(LinkId id, OutboundLink& /*link*/, message::Abort& abort) {
  const auto [transfer, flow] = find({.link = id, .transfer = abort.transfer});
  if (flow == nullptr) return;
  flow->stage = ReceiveFlow::Stage::ended;
  fail(*transfer, flow, {abort.code, abort.reason});
}

void Receiver::on(LinkId id, OutboundLink& /*link*/, message::Beat& beat) {
  for (const TransferId transfer : beat.transfers) {
    if (ReceiveFlow* flow = find({.link = id, .transfer = transfer}).flow)
      flow->last_progress = state_->now;
  }
}

void Receiver::route_found(event::MapEnded route) {
  const LinkId id = route.link;
  OutboundLink* link = find_in(links_, id);
  if (link == nullptr) return;
  link->caches.remember(std::move(route), state_->now);
  for (const TransferId waiting : keys_of(transfers_)) {
    const auto [transfer, flow] = find({.link = id, .transfer = waiting});
    if (flow != nullptr && flow->offer) open_offer(*transfer, *flow);
  }
}

void Receiver::open_offer(OpenReceive& transfer, ReceiveFlow& flow) {
  flow.source = links_.at(flow.link).caches.open(flow.link, *flow.offer, transfer.receive, *state_);
  if (!flow.source) return;
  flow.offer.reset();
  transfer.straggler_deadline = std::min(transfer.straggler_deadline, state_->now + kStragglerWait);
  try_to_plan(transfer);
}

void Receiver::try_to_plan(OpenReceive& transfer) {
  std::vector<const Source*> sources;
  for (const ReceiveFlow& flow : transfer.flows) {
    if (flow.source) sources.push_back(&*flow.source);
  }
  const bool complete = sources.size() == transfer.flows.size();
  if (!complete && state_->now < transfer.straggler_deadline) {
    state_->tick_by(transfer.straggler_deadline);
    return;
  }
  std::vector<Route> routes;
  try {
    routes = choose_routes(sources, *transfer.receive.span, *state_);
  } catch (const Uncovered& error) {
    transfer.straggler_deadline = kNever;  // Nothing changes until the next offer.
    if (complete) fail(transfer, nullptr, error);
    return;
  } catch (const Error& error) {
    fail(transfer, nullptr, error);
    return;
  }
  transfer.planned = true;
  auto route = routes.begin();
  for (ReceiveFlow& flow : transfer.flows)
    follow(transfer, flow, flow.source ? std::move(*route++) : Route{});
  advance(transfer);
}

void Receiver::follow(OpenReceive& transfer, ReceiveFlow& flow, Route route) {
  flow.route = std::move(route);
  flow.untaken_bytes = flow.route.share.bytes;
  flow.stage = ReceiveFlow::Stage::moving;
  transfer.tally.add_bytes(flow.route.staging ? "staged" : "direct", flow.untaken_bytes);
  if (flow.route.staging) transfer.tally.stats.reason = flow.source->obstacle;
  if (flow.untaken_bytes > 0) return;
  if (flow.source && unready_layer(flow.ready, *flow.source->span)) {
    await_confirmation(transfer, flow, 0);  // Its meta may be yet to come.
  } else {
    flow.stage = ReceiveFlow::Stage::ended;
    state_->send(flow.link, message::Pass{transfer.receive.id});
  }
}

/// The transfer may be gone afterwards. Its reads are left to end by themselves: they touch only
/// their regions, which stay out of use until then.
void Receiver::fail(OpenReceive& transfer, const ReceiveFlow* blamed, const Error& error) {
  if (transfer.error) return;
  if (blamed == nullptr && transfer.flows.size() == 1) blamed = transfer.flows.data();
  transfer.error.emplace(error.code(), concat("receive of '", transfer.receive.key, "'",
                                              blamed == nullptr ? "" : " from " + blamed->address,
                                              ": ", error.what()));
  for (ReceiveFlow& flow : transfer.flows) {
    if (std::exchange(flow.stage, ReceiveFlow::Stage::ended) == ReceiveFlow::Stage::ended) continue;
    state_->send(flow.link, message::Abort{.transfer = transfer.receive.id,
                                           .code = error.code(),
                                           .reason = transfer.error->what()});
  }
  for (ReceiveSlot& slot : slots_) {
    if (slot.stage == ReceiveSlot::Stage::granted && slot.flow.transfer == transfer.receive.id)
      free_slot(slot);
  }
  finish_if_done(transfer);
}

void Receiver::finish_if_done(OpenReceive& transfer) {
  const auto ended = [](const ReceiveFlow& flow) {
    return flow.stage == ReceiveFlow::Stage::ended;
  };
  if (transfer.kernels > 0 || !std::ranges::all_of(transfer.flows, ended)) return;
  const TransferId id = transfer.receive.id;
  const auto told = std::ranges::find_if(
      transfer.flows, [](const ReceiveFlow& flow) { return !flow.meta.empty(); });
  std::string meta = transfer.error || told == transfer.flows.end() ? "" : std::move(told->meta);
  state_->emit(action::Finish{.id = id,
                              .stats = transfer.tally.close(state_->now),
                              .error = std::move(transfer.error),
                              .meta = std::move(meta)});
  transfers_.erase(id);
}

void Receiver::fail_link(LinkId link, const Error& error, bool orderly) {
  const OutboundLink* lost = find_in(links_, link);
  if (lost == nullptr) return;
  state_->emit(action::ReportLoss{
      .role = Role::receiver, .peer = lost->address, .reason = error.what(), .orderly = orderly});
  by_address_.erase(lost->address);
  links_.erase(link);
  for (const TransferId id : keys_of(transfers_)) {
    const auto [transfer, flow] = find({.link = link, .transfer = id});
    if (flow == nullptr) continue;
    flow->stage = ReceiveFlow::Stage::ended;
    fail(*transfer, flow, error);
  }
}

// Links come first: a silent peer fails its queued transfers too, or they would each take their
// turn at timing out.
bool Receiver::tick() {
  std::set<LinkId> busy;
  for (const auto& [id, transfer] : transfers_) {
    for (const ReceiveFlow& flow : transfer.flows) {
      if (flow.stage != ReceiveFlow::Stage::ended) busy.insert(flow.link);
    }
  }
  bool watching = false;
  for (const LinkId id : keys_of(links_)) {
    LinkWatchdog& watchdog = links_.at(id).watchdog;
    watching |= watchdog.waiting();
    if (const auto error = watchdog.check(*state_, busy.contains(id))) {
      fail_link(id, *error);
      state_->disconnect(id, *error);
    }
  }
  std::map<LinkId, message::Beat> beats;
  for (const TransferId id : keys_of(transfers_)) tick_transfer(transfers_.at(id), beats);
  for (auto& [id, link] : links_) {
    if (link.watchdog.beat_due()) state_->send(id, std::move(beats[id]));
  }
  return watching || !transfers_.empty();
}

void Receiver::tick_transfer(OpenReceive& transfer, std::map<LinkId, message::Beat>& beats) {
  const TransferId id = transfer.receive.id;
  if (!transfer.planned && !transfer.error && transfer.straggler_deadline != kNever)
    try_to_plan(transfer);
  if (!transfers_.contains(id)) return;
  for (const ReceiveFlow& flow : transfer.flows) {
    if (flow.stage == ReceiveFlow::Stage::ended) continue;
    if (!flow.waits_for_peer()) {
      beats[flow.link].transfers.push_back(id);
    } else if (state_->stalled_since(flow.last_progress)) {
      const bool silent = flow.stage == ReceiveFlow::Stage::asked;
      fail(transfer, &flow,
           state_->timeout_error(silent ? "the source did not send this key"
                                        : "the source made no progress"));
      return;
    }
  }
}

bool Receiver::idle() const {
  return transfers_.empty() && std::ranges::all_of(slots_, [](const ReceiveSlot& slot) {
           return slot.stage == ReceiveSlot::Stage::free;
         });
}

}  // namespace kvferry::detail
