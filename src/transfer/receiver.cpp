#include "transfer/receiver.hpp"

#include <algorithm>
#include <bit>
#include <span>

namespace kvferry::detail {
namespace {

// Waiting for every offer spreads the load, but a slow rank whose cells others hold too must not
// hold up the request.
constexpr Duration kPatience = std::chrono::milliseconds(100);
// A peer that has stopped keeps its regions until the timeout. So one link leaves room for this
// many of the largest chunks: two for other links, and one that only the sender may use.
constexpr std::uint64_t kChunksLeftFree = 3;

}  // namespace

void Receiver::start(event::Receive receive) {
  Transfer& transfer = transfers_[receive.id];
  transfer.tally = Tally(ground_->now);
  transfer.flows.reserve(receive.sources.size());
  for (std::string& address : receive.sources) {
    Flow& flow = transfer.flows.emplace_back();
    flow.link = link_to(address);
    flow.address = std::move(address);
    flow.heard = ground_->now;
    ground_->say(
        flow.link,
        message::Ask{.transfer = receive.id, .key = receive.key, .receivers = receive.receivers});
  }
  transfer.receive = std::move(receive);
}

void Receiver::decline(const event::Decline& decline) {
  for (const std::string& address : decline.sources) {
    ground_->say(link_to(address),
                 message::Decline{.key = decline.key, .receivers = decline.receivers});
  }
}

void Receiver::stream_reached(TransferId id) {
  if (Transfer* transfer = find_in(transfers_, id)) {
    transfer->receive.ready = true;
    begin_moving(*transfer);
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
    drop(link, cause);
    ground_->hang_up(link, {ErrorCode::peer_lost, cause.what()});
  }
}

LinkId Receiver::link_to(const std::string& address) {
  if (const LinkId* known = find_in(by_address_, address)) return *known;
  const LinkId id = by_address_[address] = ++last_link_;
  links_[id].address = address;
  links_[id].watch.since = ground_->now;
  ground_->act(action::Connect{.link = id, .address = address});
  ground_->say(
      id, message::Hello{.secret = ground_->options.secret, .timeout_ms = ground_->timeout_ms()});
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
  from->heard = ground_->now;
  require(from->watch.greeted != std::holds_alternative<message::Welcome>(message),
          "a link starts with one greeting");
  std::visit(
      [&](auto& body) {
        if constexpr (requires { on(link, *from, body); }) {
          on(link, *from, body);
        } else {
          detail::fail(ErrorCode::invalid_argument, "only a receiver may say that");
        }
      },
      message);
}

void Receiver::on(LinkId /*id*/, Link& link, message::Welcome& welcome) {
  link.watch.greeted = true;
  ground_->keep_pace_with(welcome.timeout_ms);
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
  flow->stage = Flow::Stage::offered;
  flow->offer = std::move(offer);
  open_offer(*transfer, *flow);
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
  link->caches.remember(std::move(route));
  for (const TransferId waiting : keys_of(transfers_)) {
    const auto [transfer, flow] = find({.link = id, .transfer = waiting});
    if (flow != nullptr && flow->offer) open_offer(*transfer, *flow);
  }
}

void Receiver::open_offer(Transfer& transfer, Flow& flow) {
  const Device reader = transfer.receive.span->cache->device;
  flow.source = links_.at(flow.link).caches.open(flow.link, *flow.offer, reader, *ground_);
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
  Routes routes;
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
  transfer.direct = std::move(routes.direct);
  auto route = routes.sources.begin();
  for (Flow& flow : transfer.flows)
    follow(transfer, flow, flow.source ? std::move(*route++) : Routes::Route{});
  begin_moving(transfer);
  settle(transfer);
}

void Receiver::follow(Transfer& transfer, Flow& flow, Routes::Route route) {
  flow.bytes = route.share.bytes;
  flow.staging = std::move(route.staging);
  flow.stage = flow.bytes == 0 ? Flow::Stage::ended : Flow::Stage::moving;
  transfer.tally.add_bytes(flow.staging ? "staged" : "direct", flow.bytes);
  if (flow.bytes == 0) {
    ground_->say(flow.link, message::Pass{transfer.receive.id});
  } else if (flow.staging) {
    transfer.tally.stats.reason = flow.source->obstacle;
    ground_->say(flow.link, message::Pull{.transfer = transfer.receive.id,
                                          .boxes = std::move(route.share.boxes),
                                          .chunk_bytes = flow.staging->chunk_bytes,
                                          .through_device =
                                              flow.staging->memory.kind == Memory::Kind::device});
  }
}

void Receiver::begin_moving(Transfer& transfer) {
  if (!transfer.planned || !transfer.receive.ready || transfer.error) return;
  transfer.tally.begin_moving(ground_->now);
  if (transfer.direct) direct_turns_.push({.transfer = transfer.receive.id});
  for (const Flow& flow : transfer.flows) {
    if (!flow.staging) continue;
    links_.at(flow.link).turns.push({.link = flow.link, .transfer = transfer.receive.id});
    queue(flow.link);
  }
}

void Receiver::queue(LinkId id) {
  Link* link = find_in(links_, id);
  if (link != nullptr && !link->turns.empty() && !std::exchange(link->has_turn, true))
    turns_.push({.link = id});
}

bool Receiver::has_its_share(LinkId id) const {
  std::uint32_t slots = 0;
  double share = 0;
  for (const Slot& slot : std::span(slots_).first<kChunkSlots>()) {
    if (slot.stage == Slot::Stage::free || slot.flow.link != id) continue;
    ++slots;
    const ArenaSizes arena = ground_->credits.sizes(slot.region.memory.kind);
    share += static_cast<double>(std::bit_ceil(slot.region.bytes)) /
             static_cast<double>(arena.bytes - kChunksLeftFree * arena.chunk_bytes);
  }
  return slots >= kChunkSlots / 2 || share > 0.999;
}

void Receiver::pump() {
  start_direct();
  while (!turns_.empty()) {
    const LinkId next = turns_.front().link;
    Link* link = find_in(links_, next);
    const bool served = link != nullptr && !has_its_share(next);
    if (served) {
      const FlowId id = link->turns.front();
      const Found found = find(id);
      if (found.flow != nullptr && !grant(id, found)) return;
      link->turns.pop();
      if (found.flow != nullptr && found.flow->granted < found.flow->staging->chunks)
        link->turns.push(id);
    }
    turns_.pop();
    if (link != nullptr) link->has_turn = false;
    if (served) queue(next);
  }
}

bool Receiver::grant(FlowId id, Found found) {
  const auto slots = std::span(slots_).first<kChunkSlots>();
  const auto slot = std::ranges::find(slots, Slot::Stage::free, &Slot::stage);
  if (slot == slots.end()) return false;
  Flow& flow = *found.flow;
  const Staging& staging = *flow.staging;
  const Chunk chunk = staging.scatter->chunk(flow.granted, staging.chunk_bytes);
  const auto region = ground_->credits.take(Role::receiver, staging.memory, chunk.size());
  if (!region) return false;
  if (!flow.waits_for_peer()) flow.heard = ground_->now;
  *slot = {.stage = Slot::Stage::granted, .flow = id, .index = flow.granted++, .region = *region};
  found.transfer->tally.hold(region->bytes);
  ground_->say(id.link, message::Grant{id.transfer});
  return true;
}

void Receiver::start_direct() {
  for (std::uint32_t slot = kChunkSlots; slot < slots_.size(); ++slot) {
    while (slots_[slot].stage == Slot::Stage::free && !direct_turns_.empty()) {
      const FlowId id = direct_turns_.front();
      direct_turns_.pop();
      Transfer* transfer = find_in(transfers_, id.transfer);
      if (transfer == nullptr || transfer->error) continue;
      slots_[slot].stage = Slot::Stage::copying;
      slots_[slot].flow = id;
      ++transfer->writers;
      ++transfer->tally.stats.launches;
      ground_->act(action::RunPlan{.operation = {.role = Role::receiver, .slot = slot},
                                   .plan = transfer->direct,
                                   .chunk = transfer->direct->whole(),
                                   .device = transfer->receive.span->cache->device,
                                   .region = {}});
    }
  }
}

bool Receiver::chunk_announced(const event::ChunkAnnounced& chunk) {
  const FlowId id{.link = chunk.link, .transfer = chunk.tag.transfer};
  Flow* flow = find(id).flow;
  if (flow == nullptr) return false;
  auto* slot = std::ranges::find_if(slots_, [&](const Slot& each) {
    return each.stage == Slot::Stage::granted && each.flow == id && each.index == chunk.tag.index;
  });
  require(slot != slots_.end(), "a chunk was not granted");
  require(chunk.bytes == slot->region.bytes, "a chunk has ", chunk.bytes, " B; its region has ",
          slot->region.bytes, " B");
  slot->stage = Slot::Stage::reading;
  ++flow->announced;
  links_.at(id.link).watch.chunk_started(ground_->now);
  ground_->act(
      action::ReadChunk{.operation = {.role = Role::receiver,
                                      .slot = static_cast<std::uint32_t>(slot - slots_.begin())},
                        .announcement = chunk.announcement,
                        .region = slot->region});
  return true;
}

void Receiver::operation_ended(std::uint32_t slot, const std::optional<Error>& error) {
  if (slots_.at(slot).stage == Slot::Stage::reading) {
    landed(slot, error);
  } else {
    written(slots_.at(slot), error);
  }
}

void Receiver::landed(std::uint32_t index, const std::optional<Error>& error) {
  Slot& slot = slots_.at(index);
  if (Link* link = find_in(links_, slot.flow.link)) {
    link->watch.chunk_ended(ground_->now);
    link->heard = ground_->now;
  }
  const auto [transfer, flow] = find(slot.flow);
  if (flow == nullptr || error) {
    free_slot(slot);
    if (flow != nullptr) fail(*transfer, flow, *error);
    return;
  }
  const Staging& staging = *flow->staging;
  slot.stage = Slot::Stage::scattering;
  ++transfer->writers;
  ++transfer->tally.stats.chunks;
  ++transfer->tally.stats.launches;
  ground_->act(action::RunPlan{.operation = {.role = Role::receiver, .slot = index},
                               .plan = staging.scatter,
                               .chunk = staging.scatter->chunk(slot.index, staging.chunk_bytes),
                               .device = transfer->receive.span->cache->device,
                               .region = slot.region});
  flow->heard = ground_->now;
  if (++flow->landed == staging.chunks) await_confirmation(*transfer, *flow);
}

void Receiver::written(Slot& slot, const std::optional<Error>& error) {
  Transfer& transfer = transfers_.at(slot.flow.transfer);
  const bool direct = slot.stage == Slot::Stage::copying;
  free_slot(slot);
  if (error) fail(transfer, nullptr, *error);
  for (Flow& flow : transfer.flows) {
    if (direct && flow.stage == Flow::Stage::moving && !flow.staging)
      await_confirmation(transfer, flow);
  }
  --transfer.writers;
  settle(transfer);
}

void Receiver::await_confirmation(const Transfer& transfer, Flow& flow) {
  flow.stage = Flow::Stage::confirming;
  flow.heard = ground_->now;
  ground_->say(flow.link, message::Done{.transfer = transfer.receive.id,
                                        .direct_bytes = flow.staging ? 0 : flow.bytes});
}

void Receiver::free_slot(Slot& slot) {
  if (std::exchange(slot.stage, Slot::Stage::free) == Slot::Stage::copying) return;
  ground_->credits.give_back(slot.region);
  queue(slot.flow.link);
  if (Transfer* transfer = find_in(transfers_, slot.flow.transfer))
    transfer->tally.release(slot.region.bytes);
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
  if (transfer.writers > 0 || !std::ranges::all_of(transfer.flows, ended)) return;
  const TransferId id = transfer.receive.id;
  ground_->act(action::Finish{
      .id = id, .stats = transfer.tally.close(ground_->now), .error = std::move(transfer.error)});
  transfers_.erase(id);
}

void Receiver::drop(LinkId link, const Error& error) {
  const Link* lost = find_in(links_, link);
  if (lost == nullptr) return;
  by_address_.erase(lost->address);
  links_.erase(link);
  for (const TransferId id : keys_of(transfers_)) {
    const auto [transfer, flow] = find({.link = link, .transfer = id});
    if (flow == nullptr) continue;
    flow->stage = Flow::Stage::ended;
    fail(*transfer, flow, error);
  }
}

bool Receiver::tick() {
  bool watching = false;
  for (const LinkId id : keys_of(links_)) {
    watching |= links_.at(id).watch.waiting();
    if (const auto error = check_link(id)) {
      drop(id, *error);
      ground_->hang_up(id, *error);
    }
  }
  std::map<LinkId, message::Beat> beats;
  for (const TransferId id : keys_of(transfers_)) tick_transfer(transfers_.at(id), beats);
  for (auto& [link, beat] : beats) ground_->say(link, std::move(beat));
  return watching || !transfers_.empty();
}

/// A peer that owes a chunk and says nothing at all fails its queued transfers too, or they would
/// each take their turn at timing out.
std::optional<Error> Receiver::check_link(LinkId id) const {
  const Link& link = links_.at(id);
  const auto overdue = [&](const Slot& slot) {
    if (slot.stage != Slot::Stage::granted || slot.flow.link != id) return false;
    const std::vector<Flow>& flows = transfers_.at(slot.flow.transfer).flows;
    return ground_->stalled_since(std::ranges::find(flows, id, &Flow::link)->heard);
  };
  if (ground_->stalled_since(link.heard) && std::ranges::any_of(slots_, overdue))
    return ground_->stall("the source made no progress");
  return link.watch.check(*ground_);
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
