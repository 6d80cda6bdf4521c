#include "transfer/protocol/receiver.hpp"

#include <algorithm>
#include <set>

namespace kvferry::detail {
namespace {

// Waiting for every offer spreads the load, but a slow rank whose cells others hold too must not
// hold up the request.
constexpr Duration kPatience = std::chrono::milliseconds(100);

}  // namespace

void Receiver::start(event::Receive receive) {
  if (const auto error = check_peers(receive.sources)) {
    ground_->act(action::Finish{
        .id = receive.id,
        .stats = {},
        .error = Error(error->code(), concat("receive of '", receive.key, "': ", error->what()))});
    return;
  }
  Transfer& transfer = transfers_[receive.id];
  transfer.tally = Tally(ground_->now);
  transfer.flows.reserve(receive.sources.size());
  for (std::string& address : receive.sources) {
    Flow& flow = transfer.flows.emplace_back();
    flow.link = link_to(address);
    flow.address = std::move(address);
    flow.heard = ground_->now;
    links_.at(flow.link).watch.transfer_started(ground_->now);
    ground_->say(
        flow.link,
        message::Ask{.transfer = receive.id, .key = receive.key, .receivers = receive.receivers});
  }
  transfer.receive = std::move(receive);
}

void Receiver::decline(const event::Decline& decline) {
  tell(decline.sources, message::Decline{.key = decline.key, .receivers = decline.receivers});
}

void Receiver::renew(const event::Renew& renew) { tell(renew.sources, message::Renew{renew.key}); }

/// Sends a message that belongs to no transfer, so a source that cannot be reached is only logged.
void Receiver::tell(const std::vector<std::string>& sources, const Message& message) {
  for (const std::string& address : sources) {
    if (const auto error = check_peers({address})) {
      ground_->act(
          action::ReportLoss{.role = Role::receiver, .peer = address, .reason = error->what()});
    } else {
      ground_->say(link_to(address), message);
    }
  }
}

void Receiver::stream_reached(TransferId id) {
  if (Transfer* transfer = find_in(transfers_, id)) {
    transfer->receive.ready = true;
    advance(*transfer);
  }
}

void Receiver::cancel(TransferId id, const Error& cause) {
  Transfer* transfer = find_in(transfers_, id);
  if (transfer == nullptr) return;
  const auto slowest = std::ranges::min_element(transfer->flows, {}, &Flow::stage);
  const bool silent = slowest->stage == Flow::Stage::asked;
  fail(*transfer, &*slowest,
       {cause.code(), concat(cause.what(), silent ? " before the source offered this key" : "")});
}

void Receiver::close(const Error& cause) {
  for (const TransferId id : keys_of(transfers_)) cancel(id, cause);
  for (const LinkId link : keys_of(links_)) {
    drop(link, cause, true);
    ground_->hang_up(link, {ErrorCode::peer_lost, cause.what()});
  }
}

std::optional<Error> Receiver::check_peers(const std::vector<std::string>& sources) const {
  std::size_t peers = links_.size();
  for (const std::string& address : sources) peers += by_address_.contains(address) ? 0U : 1U;
  if (peers <= ground_->options.most_peers) return std::nullopt;
  return Error(ErrorCode::invalid_argument,
               concat("this agent would read from ", peers, " peers; the limit is ",
                      ground_->options.most_peers));
}

LinkId Receiver::link_to(const std::string& address) {
  if (const LinkId* known = find_in(by_address_, address)) return *known;
  const LinkId id = by_address_[address] = ++last_link_;
  links_[id].address = address;
  links_[id].watch = LinkWatch(ground_->now);
  ground_->act(action::Connect{.link = id, .address = address});
  ground_->say(id, message::Hello{.secret = ground_->options.secret,
                                  .timeout_ms = ground_->timeout_ms(),
                                  .nixl = ground_->options.nixl});
  return id;
}

Receiver::Found Receiver::find(FlowId id) {
  Transfer* transfer = find_in(transfers_, id.transfer);
  if (transfer == nullptr || transfer->error) return {};
  const auto flow = std::ranges::find(transfer->flows, id.link, &Flow::link);
  if (flow == transfer->flows.end() || flow->stage == Flow::Stage::ended) return {};
  return {.transfer = transfer, .flow = &*flow};
}

void Receiver::hear(LinkId link, Message message) {
  Link* from = find_in(links_, link);
  if (from == nullptr) return;
  from->watch.hear(message, ground_->now);
  require(from->watch.greeted() != std::holds_alternative<message::Welcome>(message),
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

void Receiver::on(LinkId /*id*/, Link& link, message::Welcome& welcome) {
  link.watch.greet(*ground_, welcome.timeout_ms);
}

void Receiver::on(LinkId /*id*/, Link& link, message::Describe& describe) {
  link.caches.learn(std::move(describe));
}

void Receiver::on(LinkId /*id*/, Link& link, message::Forget& forget) {
  link.caches.forget(forget.cache);
}

void Receiver::on(LinkId id, Link& /*link*/, message::Offer& offer) {
  const auto [transfer, flow] = find({.link = id, .transfer = offer.transfer});
  if (flow == nullptr) return;
  require(flow->stage == Flow::Stage::asked, "a key is offered twice");
  validate(offer.ready);
  flow->stage = Flow::Stage::offered;
  flow->heard = ground_->now;
  flow->ready = std::move(offer.ready);
  flow->meta = std::move(offer.meta);
  flow->checksum = offer.checksum || ground_->options.checksum;
  flow->offer = std::move(offer);
  open_offer(*transfer, *flow);
}

void Receiver::on(LinkId id, Link& /*link*/, message::Ready& ready) {
  const auto [transfer, flow] = find({.link = id, .transfer = ready.transfer});
  if (flow == nullptr) return;
  require(flow->stage != Flow::Stage::asked, "cells are ready before they are offered");
  validate(ready.more);
  flow->ready.merge(ready.more);
  if (!ready.meta.empty()) flow->meta = std::move(ready.meta);
  flow->news = true;
  flow->heard = ground_->now;
  if (flow->source && !unready_layer(flow->ready, *flow->source->span))
    ground_->act(action::Rouse{ready.transfer});
  advance(*transfer);
}

void Receiver::on(LinkId id, Link& /*link*/, message::Confirm& confirm) {
  const auto [transfer, flow] = find({.link = id, .transfer = confirm.transfer});
  if (flow == nullptr) return;
  require(flow->stage == Flow::Stage::confirming, "it confirms before the last read");
  flow->stage = Flow::Stage::ended;
  settle(*transfer);
}

void Receiver::on(LinkId id, Link& /*link*/, message::Abort& abort) {
  const auto [transfer, flow] = find({.link = id, .transfer = abort.transfer});
  if (flow == nullptr) return;
  flow->stage = Flow::Stage::ended;
  fail(*transfer, flow, {abort.code, abort.reason});
}

void Receiver::on(LinkId id, Link& /*link*/, message::Beat& beat) {
  for (const TransferId transfer : beat.transfers) {
    if (Flow* flow = find({.link = id, .transfer = transfer}).flow) flow->heard = ground_->now;
  }
}

void Receiver::route_found(event::RouteFound route) {
  const LinkId id = route.link;
  Link* link = find_in(links_, id);
  if (link == nullptr) return;
  link->caches.remember(std::move(route), ground_->now);
  for (const TransferId waiting : keys_of(transfers_)) {
    const auto [transfer, flow] = find({.link = id, .transfer = waiting});
    if (flow != nullptr && flow->offer) open_offer(*transfer, *flow);
  }
}

void Receiver::open_offer(Transfer& transfer, Flow& flow) {
  flow.source =
      links_.at(flow.link).caches.open(flow.link, *flow.offer, transfer.receive, *ground_);
  if (!flow.source) return;
  flow.offer.reset();
  transfer.patience = std::min(transfer.patience, ground_->now + kPatience);
  try_to_plan(transfer);
}

void Receiver::try_to_plan(Transfer& transfer) {
  std::vector<const Source*> sources;
  for (const Flow& flow : transfer.flows) {
    if (flow.source) sources.push_back(&*flow.source);
  }
  const bool complete = sources.size() == transfer.flows.size();
  if (!complete && ground_->now < transfer.patience) {
    ground_->tick_by(transfer.patience);
    return;
  }
  std::vector<Route> routes;
  try {
    routes = choose_routes(sources, *transfer.receive.span, *ground_);
  } catch (const Uncovered& error) {
    transfer.patience = kNever;  // Nothing changes until the next offer.
    if (complete) fail(transfer, nullptr, error);
    return;
  } catch (const Error& error) {
    fail(transfer, nullptr, error);
    return;
  }
  transfer.planned = true;
  auto route = routes.begin();
  for (Flow& flow : transfer.flows)
    follow(transfer, flow, flow.source ? std::move(*route++) : Route{});
  advance(transfer);
}

void Receiver::follow(Transfer& transfer, Flow& flow, Route route) {
  flow.route = std::move(route);
  flow.untaken_bytes = flow.route.share.bytes;
  flow.stage = Flow::Stage::moving;
  transfer.tally.add_bytes(flow.route.staging ? "staged" : "direct", flow.untaken_bytes);
  if (flow.route.staging) transfer.tally.stats.reason = flow.source->obstacle;
  if (flow.untaken_bytes > 0) return;
  if (flow.source && unready_layer(flow.ready, *flow.source->span)) {
    await_confirmation(transfer, flow, 0);  // Its meta may be yet to come.
  } else {
    flow.stage = Flow::Stage::ended;
    ground_->say(flow.link, message::Pass{transfer.receive.id});
  }
}

/// The transfer may be gone afterwards. Its reads are left to end by themselves: they touch only
/// their regions, which stay out of use until then.
void Receiver::fail(Transfer& transfer, const Flow* culprit, const Error& error) {
  if (transfer.error) return;
  if (culprit == nullptr && transfer.flows.size() == 1) culprit = transfer.flows.data();
  transfer.error.emplace(error.code(), concat("receive of '", transfer.receive.key, "'",
                                              culprit == nullptr ? "" : " from " + culprit->address,
                                              ": ", error.what()));
  for (Flow& flow : transfer.flows) {
    if (std::exchange(flow.stage, Flow::Stage::ended) == Flow::Stage::ended) continue;
    ground_->say(flow.link, message::Abort{.transfer = transfer.receive.id,
                                           .code = error.code(),
                                           .reason = transfer.error->what()});
  }
  for (Slot& slot : slots_) {
    if (slot.stage == Slot::Stage::granted && slot.flow.transfer == transfer.receive.id)
      free_slot(slot);
  }
  settle(transfer);
}

void Receiver::settle(Transfer& transfer) {
  const auto ended = [](const Flow& flow) { return flow.stage == Flow::Stage::ended; };
  if (transfer.kernels > 0 || !std::ranges::all_of(transfer.flows, ended)) return;
  const TransferId id = transfer.receive.id;
  const auto told =
      std::ranges::find_if(transfer.flows, [](const Flow& flow) { return !flow.meta.empty(); });
  std::string meta = transfer.error || told == transfer.flows.end() ? "" : std::move(told->meta);
  ground_->act(action::Finish{.id = id,
                              .stats = transfer.tally.close(ground_->now),
                              .error = std::move(transfer.error),
                              .meta = std::move(meta)});
  transfers_.erase(id);
}

void Receiver::drop(LinkId link, const Error& error, bool orderly) {
  const Link* lost = find_in(links_, link);
  if (lost == nullptr) return;
  ground_->act(action::ReportLoss{
      .role = Role::receiver, .peer = lost->address, .reason = error.what(), .orderly = orderly});
  by_address_.erase(lost->address);
  links_.erase(link);
  for (const TransferId id : keys_of(transfers_)) {
    const auto [transfer, flow] = find({.link = link, .transfer = id});
    if (flow == nullptr) continue;
    flow->stage = Flow::Stage::ended;
    fail(*transfer, flow, error);
  }
}

// Links come first: a silent peer fails its queued transfers too, or they would each take their
// turn at timing out.
bool Receiver::tick() {
  std::set<LinkId> busy;
  for (const auto& [id, transfer] : transfers_) {
    for (const Flow& flow : transfer.flows) {
      if (flow.stage != Flow::Stage::ended) busy.insert(flow.link);
    }
  }
  bool watching = false;
  for (const LinkId id : keys_of(links_)) {
    LinkWatch& watch = links_.at(id).watch;
    watching |= watch.waiting();
    if (const auto error = watch.check(*ground_, busy.contains(id))) {
      drop(id, *error);
      ground_->hang_up(id, *error);
    }
  }
  std::map<LinkId, message::Beat> beats;
  for (const TransferId id : keys_of(transfers_)) tick_transfer(transfers_.at(id), beats);
  for (auto& [id, link] : links_) {
    if (link.watch.beat_due()) ground_->say(id, std::move(beats[id]));
  }
  return watching || !transfers_.empty();
}

void Receiver::tick_transfer(Transfer& transfer, std::map<LinkId, message::Beat>& beats) {
  const TransferId id = transfer.receive.id;
  if (!transfer.planned && !transfer.error && transfer.patience != kNever) try_to_plan(transfer);
  if (!transfers_.contains(id)) return;
  for (const Flow& flow : transfer.flows) {
    if (flow.stage == Flow::Stage::ended) continue;
    if (!flow.waits_for_peer()) {
      beats[flow.link].transfers.push_back(id);
    } else if (ground_->stalled_since(flow.heard)) {
      const bool silent = flow.stage == Flow::Stage::asked;
      fail(transfer, &flow,
           ground_->stall(silent ? "the source did not send this key"
                                 : "the source made no progress"));
      return;
    }
  }
}

bool Receiver::idle() const {
  return transfers_.empty() && std::ranges::all_of(slots_, [](const Slot& slot) {
           return slot.stage == Slot::Stage::free;
         });
}

}  // namespace kvferry::detail
