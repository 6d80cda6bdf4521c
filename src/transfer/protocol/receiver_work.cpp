// What a receiver does with its blocks: waves of chunks, direct copies, and checksums.
#include <algorithm>
#include <span>

#include "transfer/protocol/receiver.hpp"

namespace kvferry::detail {

/// The cells that have become ready since the last call.
Share Receiver::Flow::take() {
  if (!std::exchange(news, false) || untaken_bytes == 0) return {};
  Share cells = newly_ready(route.share, *source->span, taken, ready);
  taken = ready;
  untaken_bytes -= cells.bytes;
  return cells;
}

/// Queues for whatever can be moved now. The transfer may be gone afterwards.
void Receiver::advance(Transfer& transfer) {
  if (!transfer.planned || transfer.error) return;
  const TransferId id = transfer.receive.id;
  for (Flow& flow : transfer.flows) {
    if (!transfer.receive.ready || flow.stage != Flow::Stage::moving || !flow.news) continue;
    if (flow.direct()) {
      if (!std::exchange(transfer.copying, true))
        kernels_.push({.transfer = id}, transfer.receive.span->bytes);
    } else if (!flow.has_turn) {
      try {
        flow.has_turn = pull(transfer, flow);
      } catch (const Error& error) {
        fail(transfer, &flow, error);
        return;
      }
      if (!flow.has_turn) continue;
      rota_.push({.link = flow.link, .transfer = id}, flow.wave.bytes());
    }
  }
  settle(transfer);
}

/// Starts a staged flow's next wave, if any cells are ready for one.
bool Receiver::pull(Transfer& transfer, Flow& flow) {
  Share cells = flow.take();
  if (cells.bytes == 0) return false;
  flow.wave = plan_wave(*flow.route.staging, *flow.source->span, cells, *transfer.receive.span,
                        flow.granted, ground_->credits.in_use() > 0);
  transfer.tally.begin_moving(ground_->now);
  ground_->say(flow.link,
               message::Pull{.transfer = transfer.receive.id,
                             .boxes = std::move(cells.boxes),
                             .chunk_bytes = flow.wave.chunk_bytes,
                             .through_device = flow.wave.memory.kind == Memory::Kind::device});
  return true;
}

void Receiver::pump() {
  kernels_.run([this](FlowId id) { return start_kernel(id); });
  rota_.run([this](FlowId id) { return take_turn(id); });
}

/// Grants a region for the flow's next chunk, if there is room.
Turn Receiver::take_turn(FlowId id) {
  const auto [transfer, flow] = find(id);
  if (flow == nullptr) return {};
  Credits& credits = ground_->credits;
  const Region wanted{.memory = flow->wave.memory, .bytes = flow->wave.chunk(flow->granted).size()};
  if (over_share(
          std::span<const Slot>(slots_).first<kChunkSlots>(),
          [&](const Slot& slot) { return slot.flow.link == id.link; }, wanted,
          credits.room(Role::receiver, wanted.memory))) {
    return {.hitch = Turn::Hitch::over_share};
  }
  Slot* slot = first_free(std::span(slots_).first<kChunkSlots>());
  const auto region =
      slot == nullptr ? std::nullopt : credits.take(Role::receiver, wanted.memory, wanted.bytes);
  if (!region) return {.hitch = Turn::Hitch::no_room};

  if (!flow->waits_for_peer()) flow->heard = ground_->now;
  *slot = {.stage = Slot::Stage::granted,
           .flow = id,
           .index = flow->granted++,
           .region = *region,
           .wave = flow->wave};
  transfer->tally.hold(region->bytes);
  ground_->say(id.link, message::Grant{id.transfer});
  try {
    flow->has_turn = flow->granted < flow->wave.end() || pull(*transfer, *flow);
  } catch (const Error& error) {
    fail(*transfer, flow, error);
    return {};
  }
  return {.bytes = flow->has_turn ? flow->wave.bytes() : 0};
}

Turn Receiver::start_kernel(FlowId id) {
  Transfer* transfer = find_in(transfers_, id.transfer);
  if (transfer == nullptr || transfer->error) return {};
  Slot* slot = first_free(std::span(slots_).last<kKernelSlots>());
  if (slot == nullptr) return {.hitch = Turn::Hitch::no_room};
  slot->flow = id;
  try {
    if (id.link == 0) {
      copy_direct(*transfer, *slot);
    } else {
      sum(*transfer, *find(id).flow, *slot);
    }
  } catch (const Error& error) {
    fail(*transfer, nullptr, error);
  }
  return {};
}

/// One launch for what all mapped sources have ready.
void Receiver::copy_direct(Transfer& transfer, Slot& slot) {
  std::vector<SpanPtr> sources;
  std::vector<Share> shares;
  for (Flow& flow : transfer.flows) {
    Share cells = flow.direct() ? flow.take() : Share{};
    if (cells.bytes == 0) continue;
    sources.push_back(flow.source->span);
    shares.push_back(std::move(cells));
  }
  transfer.copying = !shares.empty();
  if (shares.empty()) return;
  const SpanData& destination = *transfer.receive.span;
  const auto plan = std::make_shared<Plan>(Plan::copy(sources, shares, destination));
  const Device reader = transfer.receive.reader(sources.front()->cache->device);
  slot.stage = Slot::Stage::copying;
  ++transfer.kernels;
  ++transfer.tally.stats.launches;
  transfer.tally.begin_moving(ground_->now);
  ground_->act(action::RunPlan{.operation = operation_of(slot),
                               .plan = plan,
                               .chunk = plan->whole(),
                               .device = reader,
                               .region = {},
                               .to_host = reader != destination.cache->device});
}

void Receiver::sum(Transfer& transfer, const Flow& flow, Slot& slot) {
  const SpanData& destination = *transfer.receive.span;
  auto plan = std::make_shared<Plan>(
      Plan::scatter(*flow.source->span, flow.route.share.boxes, destination));
  slot.stage = Slot::Stage::summing;
  ++transfer.kernels;
  ++transfer.tally.stats.launches;
  ground_->act(action::SumCells{.operation = operation_of(slot),
                                .plan = std::move(plan),
                                .device = destination.cache->device});
}

OperationId Receiver::operation_of(const Slot& slot) const {
  return {.role = Role::receiver, .slot = static_cast<std::uint32_t>(&slot - slots_.data())};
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
  ground_->act(action::ReadChunk{.operation = operation_of(*slot),
                                 .announcement = chunk.announcement,
                                 .region = slot->region});
  return true;
}

void Receiver::operation_ended(const event::OperationEnded& ended) {
  Slot& slot = slots_.at(ended.operation.slot);
  if (slot.stage == Slot::Stage::reading) {
    landed(slot, ended.error);
  } else {
    kernel_ended(slot, ended);
  }
}

void Receiver::landed(Slot& slot, const std::optional<Error>& error) {
  if (Link* link = find_in(links_, slot.flow.link)) link->watch.chunk_ended(ground_->now);
  const auto [transfer, flow] = find(slot.flow);
  if (flow == nullptr || error) {
    free_slot(slot);
    if (flow != nullptr) fail(*transfer, flow, *error);
    return;
  }
  slot.stage = Slot::Stage::scattering;
  ++transfer->kernels;
  ++transfer->tally.stats.chunks;
  ++transfer->tally.stats.launches;
  ground_->act(action::RunPlan{.operation = operation_of(slot),
                               .plan = slot.wave.plan,
                               .chunk = slot.wave.chunk(slot.index),
                               .device = transfer->receive.span->cache->device,
                               .region = slot.region});
  flow->heard = ground_->now;
  ++flow->writers;
  ++flow->landed;
  // The confirmation overlaps the last scatters, unless a checksum has to follow them.
  if (!flow->checksum) finish_reading(*transfer, *flow);
}

void Receiver::kernel_ended(Slot& slot, const event::OperationEnded& ended) {
  Transfer& transfer = transfers_.at(slot.flow.transfer);
  const Slot::Stage work = slot.stage;
  free_slot(slot);
  if (ended.error) fail(transfer, nullptr, *ended.error);
  --transfer.kernels;
  if (transfer.error) {
    settle(transfer);
    return;
  }
  Flow* flow = find(slot.flow).flow;
  if (work == Slot::Stage::copying) {
    transfer.copying = false;
    for (Flow& each : transfer.flows) {
      if (each.direct()) finish_reading(transfer, each);
    }
  } else if (work == Slot::Stage::summing) {
    await_confirmation(transfer, *flow, ended.checksum);
  } else if (flow != nullptr && --flow->writers == 0 && flow->checksum) {
    finish_reading(transfer, *flow);
  }
  advance(transfer);
}

/// Goes on to the checksum or the confirmation, if all of the flow's cells have been read.
void Receiver::finish_reading(const Transfer& transfer, Flow& flow) {
  if (flow.untaken_bytes > 0 || flow.landed < flow.wave.end()) return;
  if (flow.checksum) {
    flow.stage = Flow::Stage::checking;
    kernels_.push({.link = flow.link, .transfer = transfer.receive.id}, flow.route.share.bytes);
  } else {
    await_confirmation(transfer, flow, 0);
  }
}

void Receiver::await_confirmation(const Transfer& transfer, Flow& flow, std::uint64_t checksum) {
  flow.stage = Flow::Stage::confirming;
  flow.heard = ground_->now;
  Share& share = flow.route.share;
  ground_->say(flow.link,
               message::Done{.transfer = transfer.receive.id,
                             .direct_bytes = flow.route.staging ? 0 : share.bytes,
                             .checked = flow.checksum ? std::move(share.boxes) : std::vector<Box>{},
                             .checksum = checksum});
}

void Receiver::free_slot(Slot& slot) {
  slot.stage = Slot::Stage::free;
  if (!std::exchange(slot.wave, {}).plan) return;  // A kernel slot has no region.
  ground_->credits.give_back(slot.region);
  if (Transfer* transfer = find_in(transfers_, slot.flow.transfer))
    transfer->tally.release(slot.region.bytes);
}

}  // namespace kvferry::detail
