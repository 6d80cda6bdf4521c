#include "transfer/protocol/receiver/chunk_receiver.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "copy/packed_chunk.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kChunksPerLoneWave = 4;
// No wave is cut into chunks smaller than the largest chunk divided by this.
constexpr std::uint64_t kMaxChunkDivisor = 8;

/// A wave that runs alone is cut into several chunks, so that its gather, transport and scatter
/// overlap. In a busy arena the wave overlaps with other waves instead, so the best chunks are the
/// largest that fill their power-of-two regions.
std::uint64_t choose_chunk_bytes(std::uint64_t wave_bytes, std::uint64_t largest, bool busy) {
  const std::uint64_t wanted =
      busy ? std::bit_floor(wave_bytes) : std::bit_ceil(wave_bytes / kChunksPerLoneWave);
  return std::clamp(wanted, largest / kMaxChunkDivisor, largest);
}

}  // namespace

bool ChunkReceiver::find_lane(OpenReceive& receive, ReceiveFlow& flow) {
  if (flow.lane) return true;
  const LaneChoice* choice = links_->lane_for({.link = flow.link,
                                               .source = flow.source->span->cache->device,
                                               .destination = receive.request.span->cache->device});
  if (choice == nullptr) return false;
  flow.lane = *choice;
  receive.stats.add_bytes(choice->lane, flow.share.bytes);
  const std::string& reason = flow.staged_path()->reason;
  receive.stats.set_reason(choice->reason.empty() ? reason : reason + "; " + choice->reason);
  return true;
}

void ChunkReceiver::queue_wave(OpenReceive& receive, ReceiveFlow& flow) {
  if (flow.queued || !pull(receive, flow)) return;
  flow.queued = true;
  queue_.push({.link = flow.link, .transfer = receive.request.id}, flow.wave.bytes());
}

/// Starts the flow's next wave. Returns false if no new cells are ready.
bool ChunkReceiver::pull(OpenReceive& receive, ReceiveFlow& flow) {
  Share cells = flow.take_ready_cells();
  if (cells.bytes == 0) return false;
  const bool through_device = flow.lane->through_device;
  const std::uint64_t largest = flow.source->chunk_limits.largest(through_device);
  const bool busy = state_->credits.in_use() > 0 || !slots_->all_free();
  flow.wave = {.plan = std::make_shared<Plan>(
                   Plan::scatter(*flow.source->span, cells.boxes, *receive.request.span)),
               .lane = flow.lane->lane,
               .memory = staging_memory(receive.request.span->cache->device, through_device),
               .chunk_bytes = choose_chunk_bytes(cells.bytes, largest, busy),
               .first = flow.granted,
               .pack = state_->options.packs(receive.request.span->cache->device, flow.lane->lane)};
  receive.stats.begin_moving(state_->now);
  state_->send(flow.link, message::Pull{.transfer = receive.request.id,
                                        .boxes = std::move(cells.boxes),
                                        .chunk_bytes = flow.wave.chunk_bytes,
                                        .lane = flow.wave.lane,
                                        .through_device = through_device,
                                        .pack = flow.wave.pack});
  return true;
}

void ChunkReceiver::grant_regions() {
  queue_.run([this](FlowId id) { return grant_next(id); });
}

TurnResult ChunkReceiver::grant_next(FlowId id) {
  const auto [receive, flow] = table_->find_flow(id);
  if (flow == nullptr) return {};
  if (slots_->exceeds_link_quota(id.link, flow->wave, flow->granted))
    return {.blocked_by = BlockedBy::exceeds_quota};
  const ReceiveSlot* slot = slots_->acquire(id, flow->wave, flow->granted);
  if (slot == nullptr) return {.blocked_by = BlockedBy::no_room};

  // Time spent in the queue must not count toward the sender's timeout.
  if (!flow->waits_for_peer()) flow->last_progress = state_->now;
  ++flow->granted;
  receive->stats.hold_staging(slot->region.bytes);
  state_->send(id.link, message::Grant{id.transfer});
  try {
    flow->queued = flow->granted < flow->wave.end() || pull(*receive, *flow);
  } catch (const Error& error) {
    table_->fail(*receive, flow, error);
    return {};
  }
  return {.requeue_bytes = flow->queued ? flow->wave.bytes() : 0};
}

bool ChunkReceiver::chunk_announced(const event::ChunkAnnounced& chunk) {
  const FlowId id{.link = chunk.link, .transfer = chunk.tag.transfer};
  const auto [receive, flow] = table_->find_flow(id);
  if (flow == nullptr) return false;
  ReceiveSlot* slot = slots_->find_granted(id, chunk.tag.index);
  if (slot == nullptr) fail(ErrorCode::invalid_argument, "a chunk was not granted");
  const Chunk granted = slot->wave.chunk(slot->index);
  if (slot->wave.pack) slot->packed = packing::layout_received(granted, chunk.bytes);
  require(slot->packed || chunk.bytes == granted.size(), "a chunk has ", chunk.bytes,
          " B; its grant was for ", granted.size(), " B");
  require(chunk.lane == slot->wave.lane, "a chunk is on the wrong lane");
  ++flow->announced;
  if (lends_chunks(chunk.lane)) {
    slot->borrowed = chunk.announcement;
    scatter(*slot, *receive, *flow);
    return true;
  }
  slot->stage = ReceiveSlot::Stage::reading;
  links_->at(id.link).watchdog.chunk_started(state_->now);
  ArenaRegion filled = slot->region;
  filled.bytes = chunk.bytes;
  state_->emit(action::ReadChunk{.operation = slots_->operation_of(*slot),
                                 .announcement = chunk.announcement,
                                 .region = filled});
  return true;
}

OpenReceive* ChunkReceiver::operation_ended(const event::OperationEnded& ended) {
  ReceiveSlot& slot = slots_->at(ended.operation);
  if (slot.stage != ReceiveSlot::Stage::reading) return scatter_ended(slot, ended.error);
  read_ended(slot, ended.error);
  return nullptr;
}

void ChunkReceiver::read_ended(ReceiveSlot& slot, const std::optional<Error>& error) {
  if (OutboundLink* link = links_->find(slot.flow.link)) link->watchdog.chunk_ended(state_->now);
  const auto [receive, flow] = table_->find_flow(slot.flow);
  if (flow == nullptr || error) {
    free_slot(slot);
    if (flow != nullptr) table_->fail(*receive, flow, *error);
    return;
  }
  scatter(slot, *receive, *flow);
}

void ChunkReceiver::scatter(ReceiveSlot& slot, OpenReceive& receive, ReceiveFlow& flow) {
  slot.stage = ReceiveSlot::Stage::scattering;
  ++receive.running_kernels;
  receive.stats.count_chunk();
  receive.stats.count_launch();
  if (slot.packed) receive.stats.count_packed(slot.region.bytes);
  state_->emit(action::RunPlan{
      .operation = slots_->operation_of(slot),
      .plan = slot.wave.plan,
      .chunk = slot.wave.chunk(slot.index),
      .device = receive.request.span->cache->device,
      .region = slot.borrowed == nullptr ? std::optional(slot.region) : std::nullopt,
      .borrowed = slot.borrowed,
      .packed = slot.packed});
  flow.last_progress = state_->now;
  ++flow.running_scatters;
  ++flow.arrived;
  // Where it is safe, Done is sent now, so that the round trip overlaps the last scatters.
  if (!flow.done_follows_scatters()) kernels_->finish_reading(receive, flow);
}

OpenReceive* ChunkReceiver::scatter_ended(ReceiveSlot& slot, const std::optional<Error>& error) {
  const FlowId id = slot.flow;
  OpenReceive& receive = table_->at(id.transfer);
  if (slot.borrowed != nullptr) state_->emit(action::ReleaseChunk{slot.borrowed});
  free_slot(slot);
  if (!table_->kernel_ended(receive, error)) return nullptr;
  // The flow is null if its Confirm has overtaken this scatter.
  ReceiveFlow* flow = table_->find_flow(id).flow;
  if (flow != nullptr && --flow->running_scatters == 0 && flow->done_follows_scatters())
    kernels_->finish_reading(receive, *flow);
  return &receive;
}

void ChunkReceiver::free_slot(ReceiveSlot& slot) {
  if (OpenReceive* receive = table_->find(slot.flow.transfer))
    receive->stats.release_staging(slot.region.bytes);
  slots_->release(slot);
}

}  // namespace kvferry::detail
