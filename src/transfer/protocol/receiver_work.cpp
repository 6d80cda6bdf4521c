// What a receiver does with its blocks: waves of chunks, direct copies, and checksums.
#include <algorithm>
#include <span>

#include "transfer/protocol/receiver.hpp"

namespace kvferry::detail {

/// The cells that have become ready since the last call.
Share Receiver::ReceiveFlow::take() {
  if (!std::exchange(newly_ready_cells, false) || untaken_bytes == 0) return {};
  Share cells = newly_ready(route.share, *source->span, taken, ready);
  taken = ready;
  untaken_bytes -= cells.bytes;
  return cells;
}

/// Queues for whatever can be moved now. The transfer may be gone afterwards.
void Receiver::advance(OpenReceive& transfer) {
  if (!transfer.planned || transfer.error) return;
  const TransferId id = transfer.receive.id;
  for (ReceiveFlow& flow : transfer.flows) {
    if (!transfer.receive.ready || flow.stage != ReceiveFlow::Stage::moving ||
        !flow.newly_ready_cells)
      continue;
    if (flow.direct()) {
      if (!std::exchange(transfer.copying, true))
        kernels_.push({.transfer = id}, transfer.receive.span->bytes);
    } else if (!flow.queued) {
      try {
        flow.queued = pull(transfer, flow);
      } catch (const Error& error) {
        fail(transfer, &flow, error);
        return;
      }
      if (!flow.queued) continue;
      chunk_queue_.push({.link = flow.link, .transfer = id}, flow.wave.bytes());
    }
  }
  finish_if_done(transfer);
}

/// Starts a staged flow's next wave, if any cells are ready for one.
bool Receiver::pull(OpenReceive& transfer, ReceiveFlow& flow) {
  Share cells = flow.take();
  if (cells.bytes == 0) return false;
  flow.wave = plan_wave(*flow.route.staging, *flow.source->span, cells, *transfer.receive.span,
                        flow.granted, state_->credits.in_use() > 0);
  transfer.tally.begin_moving(state_->now);
  state_->send(flow.link,
               message::Pull{.transfer = transfer.receive.id,
                             .boxes = std::move(cells.boxes),
                             .chunk_bytes = flow.wave.chunk_bytes,
                             .through_device = flow.wave.memory.kind == Memory::Kind::device});
  return true;
}

void Receiver::start_queued_work() {
  kernels_.run([this](FlowId id) { return start_kernel(id); });
  chunk_queue_.run([this](FlowId id) { return take_turn(id); });
}

/// Grants a region for the flow's next chunk, if there is room.
TurnResult Receiver::take_turn(FlowId id) {
  const auto [transfer, flow] = find(id);
  if (flow == nullptr) return {};
  Credits& credits = state_->credits;
  const ArenaRegion wanted{.memory = flow->wave.memory,
                           .bytes = flow->wave.chunk(flow->granted).size()};
  if (over_share(
          std::span<const ReceiveSlot>(slots_).first<kChunkSlots>(),
          [&](const ReceiveSlot& slot) { return slot.flow.link == id.link; }, wanted,
          credits.free_bytes(Role::receiver, wanted.memory))) {
    return {.blocked_by = TurnResult::BlockedBy::over_share};
  }
  ReceiveSlot* slot = first_free(std::span(slots_).first<kChunkSlots>());
  const auto region =
      slot == nullptr ? std::nullopt : credits.acquire(Role::receiver, wanted.memory, wanted.bytes);
  if (!region) return {.blocked_by = TurnResult::BlockedBy::no_room};

  if (!flow->waits_for_peer()) flow->last_progress = state_->now;
  *slot = {.stage = ReceiveSlot::Stage::granted,
           .flow = id,
           .index = flow->granted++,
           .region = *region,
           .wave = flow->wave};
  transfer->tally.hold(region->bytes);
  state_->send(id.link, message::Grant{id.transfer});
  try {
    flow->queued = flow->granted < flow->wave.end() || pull(*transfer, *flow);
  } catch (const Error& error) {
    fail(*transfer, flow, error);
    return {};
  }
  return {.requeue_bytes = flow->queued ? flow->wave.bytes() : 0};
}

TurnResult Receiver::start_kernel(FlowId id) {
  OpenReceive* transfer = find_in(transfers_, id.transfer);
  if (transfer == nullptr || transfer->error) return {};
  ReceiveSlot* slot = first_free(std::span(slots_).last<kKernelSlots>());
  if (slot == nullptr) return {.blocked_by = TurnResult::BlockedBy::no_room};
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
void Receiver::copy_direct(OpenReceive& transfer, ReceiveSlot& slot) {
  std::vector<SpanPtr> sources;
  std::vector<Share> shares;
  for (ReceiveFlow& flow : transfer.flows) {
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
  slot.stage = ReceiveSlot::Stage::copying;
  ++transfer.kernels;
  ++transfer.tally.stats.launches;
  transfer.tally.begin_moving(state_->now);
  state_->emit(action::RunPlan{.operation = operation_of(slot),
                               .plan = plan,
                               .chunk = plan->whole(),
                               .device = reader,
                               .region = {},
                               .to_host = reader != destination.cache->device});
}

void Receiver::sum(OpenReceive& transfer, const ReceiveFlow& flow, ReceiveSlot& slot) {
  const SpanData& destination = *transfer.receive.span;
  auto plan = std::make_shared<Plan>(
      Plan::scatter(*flow.source->span, flow.route.share.boxes, destination));
  slot.stage = ReceiveSlot::Stage::summing;
  ++transfer.kernels;
  ++transfer.tally.stats.launches;
  state_->emit(action::ComputeChecksum{.operation = operation_of(slot),
                                       .plan = std::move(plan),
                                       .device = destination.cache->device});
}

OperationId Receiver::operation_of(const ReceiveSlot& slot) const {
  return {.role = Role::receiver, .slot = static_cast<std::uint32_t>(&slot - slots_.data())};
}

bool Receiver::chunk_announced(const event::ChunkAnnounced& chunk) {
  const FlowId id{.link = chunk.link, .transfer = chunk.tag.transfer};
  ReceiveFlow* flow = find(id).flow;
  if (flow == nullptr) return false;
  auto* slot = std::ranges::find_if(slots_, [&](const ReceiveSlot& each) {
    return each.stage == ReceiveSlot::Stage::granted && each.flow == id &&
           each.index == chunk.tag.index;
  });
  require(slot != slots_.end(), "a chunk was not granted");
  require(chunk.bytes == slot->region.bytes, "a chunk has ", chunk.bytes, " B; its region has ",
          slot->region.bytes, " B");
  slot->stage = ReceiveSlot::Stage::reading;
  ++flow->announced;
  links_.at(id.link).watchdog.chunk_started(state_->now);
  state_->emit(action::ReadChunk{.operation = operation_of(*slot),
                                 .announcement = chunk.announcement,
                                 .region = slot->region});
  return true;
}

void Receiver::operation_ended(const event::OperationEnded& ended) {
  ReceiveSlot& slot = slots_.at(ended.operation.slot);
  if (slot.stage == ReceiveSlot::Stage::reading) {
    landed(slot, ended.error);
  } else {
    kernel_ended(slot, ended);
  }
}

void Receiver::landed(ReceiveSlot& slot, const std::optional<Error>& error) {
  if (OutboundLink* link = find_in(links_, slot.flow.link)) link->watchdog.chunk_ended(state_->now);
  const auto [transfer, flow] = find(slot.flow);
  if (flow == nullptr || error) {
    free_slot(slot);
    if (flow != nullptr) fail(*transfer, flow, *error);
    return;
  }
  slot.stage = ReceiveSlot::Stage::scattering;
  ++transfer->kernels;
  ++transfer->tally.stats.chunks;
  ++transfer->tally.stats.launches;
  state_->emit(action::RunPlan{.operation = operation_of(slot),
                               .plan = slot.wave.plan,
                               .chunk = slot.wave.chunk(slot.index),
                               .device = transfer->receive.span->cache->device,
                               .region = slot.region});
  flow->last_progress = state_->now;
  ++flow->writers;
  ++flow->landed;
  // The confirmation overlaps the last scatters, unless a checksum has to follow them.
  if (!flow->checksum) finish_reading(*transfer, *flow);
}

void Receiver::kernel_ended(ReceiveSlot& slot, const event::OperationEnded& ended) {
  OpenReceive& transfer = transfers_.at(slot.flow.transfer);
  const ReceiveSlot::Stage work = slot.stage;
  free_slot(slot);
  if (ended.error) fail(transfer, nullptr, *ended.error);
  --transfer.kernels;
  if (transfer.error) {
    finish_if_done(transfer);
    return;
  }
  ReceiveFlow* flow = find(slot.flow).flow;
  if (work == ReceiveSlot::Stage::copying) {
    transfer.copying = false;
    for (ReceiveFlow& each : transfer.flows) {
      if (each.direct()) finish_reading(transfer, each);
    }
  } else if (work == ReceiveSlot::Stage::summing) {
    await_confirmation(transfer, *flow, ended.checksum);
  } else if (flow != nullptr && --flow->writers == 0 && flow->checksum) {
    finish_reading(transfer, *flow);
  }
  advance(transfer);
}

/// Goes on to the checksum or the confirmation, if all of the flow's cells have been read.
void Receiver::finish_reading(const OpenReceive& transfer, ReceiveFlow& flow) {
  if (flow.untaken_bytes > 0 || flow.landed < flow.wave.end()) return;
  if (flow.checksum) {
    flow.stage = ReceiveFlow::Stage::checking;
    kernels_.push({.link = flow.link, .transfer = transfer.receive.id}, flow.route.share.bytes);
  } else {
    await_confirmation(transfer, flow, 0);
  }
}

void Receiver::await_confirmation(const OpenReceive& transfer, ReceiveFlow& flow,
                                  std::uint64_t checksum) {
  flow.stage = ReceiveFlow::Stage::confirming;
  flow.last_progress = state_->now;
  Share& share = flow.route.share;
  state_->send(flow.link,
               message::Done{.transfer = transfer.receive.id,
                             .direct_bytes = flow.route.staging ? 0 : share.bytes,
                             .checked = flow.checksum ? std::move(share.boxes) : std::vector<Box>{},
                             .checksum = checksum});
}

void Receiver::free_slot(ReceiveSlot& slot) {
  slot.stage = ReceiveSlot::Stage::free;
  if (!std::exchange(slot.wave, {}).plan) return;  // A kernel slot has no region.
  state_->credits.release(slot.region);
  if (OpenReceive* transfer = find_in(transfers_, slot.flow.transfer))
    transfer->tally.release(slot.region.bytes);
}

}  // namespace kvferry::detail
