#include "transfer/protocol/sender/chunk_sender.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "copy/packed_chunk.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kMinChunkBytes = 64;
// Chunks are gathered ahead of their grants, so that a grant finds its chunk ready, and processes
// that share a GPU switch less often. These bound the number of such chunks and their bytes, over
// all flows together. The bytes are counted in chunks of the largest size.
constexpr std::uint32_t kMaxChunksAhead = 10;
constexpr std::uint64_t kMaxFullChunksAhead = 3;

}  // namespace

void ChunkSender::on_pull(LinkId link, const message::Pull& pull) {
  SendFlow* flow = find_flow(*links_, {.link = link, .transfer = pull.transfer});
  if (flow == nullptr) return;
  require(flow->entry->send && flow->granted == flow->pulled && !flow->done,
          "a pull must follow an offer, or the last grant of the pull before");
  const SpanData& span = *flow->entry->send->span;
  require(!pull.boxes.empty(), "a pull is for no cells");
  flow->pulled_bytes += flow->entry->require_on_offer(pull.boxes);
  require(flow->pulled_bytes <= span.bytes, "it asks for more than is on offer");
  const Memory memory = staging_memory(span.cache->device, pull.through_device);
  require(std::has_single_bit(pull.chunk_bytes) && pull.chunk_bytes >= kMinChunkBytes &&
              pull.chunk_bytes <= state_->credits.sizes(memory.kind).chunk_bytes,
          "chunks of ", pull.chunk_bytes, " B do not fit the arena");
  flow->waves.push_back(
      {.plan = std::make_shared<Plan>(Plan::gather(span, pull.boxes)),
       .lane = pull.lane,
       .memory = memory,
       .chunk_bytes = pull.chunk_bytes,
       .first = flow->pulled,
       .pack = pull.pack && state_->options.packs(span.cache->device, pull.lane)});
  flow->pulled = flow->waves.back().end();
  flow->lane = pull.lane;
  flow->last_progress = state_->now;
}

void ChunkSender::on_grant(LinkId link, const message::Grant& grant) {
  const FlowId id{.link = link, .transfer = grant.transfer};
  SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr) return;
  require(flow->granted < std::min(flow->pulled, flow->started + kChunkSlots),
          "a grant is for no chunk");
  const std::uint64_t index = flow->granted++;
  for (SendSlot& slot : slots_) {
    if (slot.stage == SendSlot::Stage::free || slot.flow != id || slot.index != index) continue;
    slot.granted = true;
    if (slot.stage == SendSlot::Stage::gathered) send_chunk(slot);
  }
  last_granted_ = id;
  if (flow->started < flow->granted && !std::exchange(flow->queued, true))
    queue_.push(id, flow->waves.front().bytes());
}

void ChunkSender::start_gathers() {
  const bool room = queue_.run([this](FlowId id) { return gather_granted(id); });
  // Do not gather ahead while a granted chunk waits, or that chunk might never get its room.
  if (room && last_granted_ && !queue_.holds(last_granted_->link)) gather_ahead(*last_granted_);
}

TurnResult ChunkSender::gather_granted(FlowId id) {
  SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr) return {};
  const Wave& wave = flow->waves.front();
  // Chunks that were gathered ahead do not count toward the link's share. The receiver may be
  // unable to grant them until this chunk has arrived, so counting them could deadlock.
  const auto held = [&](const SendSlot& slot) { return slot.granted && slot.flow.link == id.link; };
  const ArenaRegion wanted{.memory = wave.memory, .bytes = wave.chunk(flow->started).size()};
  if (exceeds_quota(slots_, held, wanted, state_->credits.free_bytes(Role::sender, wave.memory)))
    return {.blocked_by = BlockedBy::exceeds_quota};
  if (!gather_next(id, *flow)) return {.blocked_by = BlockedBy::no_room};
  flow->queued = flow->started < flow->granted;
  return {.requeue_bytes = flow->queued ? flow->waves.front().bytes() : 0};
}

/// Gathers the chunks that are likely to be granted next. A receiver reaches its transfers in the
/// order in which it started them, so go on from the flow that was granted last.
void ChunkSender::gather_ahead(FlowId from) {
  InboundLink* link = find_in(*links_, from.link);
  if (link == nullptr) return;
  std::uint32_t chunks = 0;
  std::uint64_t bytes = 0;
  for (const SendSlot& slot : slots_) {
    if (slot.stage == SendSlot::Stage::free || slot.granted) continue;
    ++chunks;
    bytes += slot.region.bytes;
  }
  auto next = link->flows.lower_bound(from.transfer);
  for (std::uint32_t seen = 0; seen < kChunkSlots && next != link->flows.end(); ++seen, ++next) {
    auto& [transfer, flow] = *next;
    while (flow.started < flow.pulled) {
      const Wave& wave = flow.waves.front();
      bytes += wave.chunk(flow.started).size();
      if (++chunks > kMaxChunksAhead ||
          bytes > kMaxFullChunksAhead * state_->credits.sizes(wave.memory.kind).chunk_bytes ||
          !gather_next({.link = from.link, .transfer = transfer}, flow)) {
        return;
      }
    }
  }
}

/// Starts the gather of the flow's next chunk. Returns false if no slot or no region is free.
bool ChunkSender::gather_next(FlowId id, SendFlow& flow) {
  SendSlot* slot = slots_.first_free();
  if (slot == nullptr) return false;
  const Wave& wave = flow.waves.front();
  const Chunk chunk = wave.chunk(flow.started);
  const bool granted = flow.started < flow.granted;
  Credits& credits = state_->credits;
  const auto region = granted ? credits.acquire(Role::sender, wave.memory, chunk.size())
                              : credits.acquire_shared(wave.memory, chunk.size());
  if (!region) return false;

  auto packed = wave.pack ? packing::layout_to_send(*wave.plan, chunk) : std::nullopt;
  if (packed && !packing_backoff_.should_try()) packed.reset();
  SendEntry& entry = *flow.entry;
  *slot = {.stage = SendSlot::Stage::gathering,
           .flow = id,
           .index = flow.started++,
           .region = *region,
           .lane = wave.lane,
           .granted = granted,
           .may_pack = packed.has_value(),
           .entry = &entry};
  flow.held_bytes += region->bytes;
  ++flow.running_operations;
  ++entry.running_kernels;
  entry.stats.hold_staging(region->bytes);
  entry.stats.count_launch();
  state_->emit(action::RunPlan{.operation = slots_.operation_of(*slot),
                               .plan = wave.plan,
                               .chunk = chunk,
                               .device = entry.send->span->cache->device,
                               .region = region,
                               .packed = packed});
  if (flow.started == wave.end()) flow.waves.erase(flow.waves.begin());
  return true;
}

void ChunkSender::gather_ended(const event::OperationEnded& ended) {
  SendSlot& slot = slots_.at(ended.operation);
  slot.packed_size = ended.packed_size;
  if (slot.may_pack) packing_backoff_.record(slot.packed_size > 0);
  --slot.entry->running_kernels;
  slot.entry = nullptr;
  if (record_progress(slot.flow) == nullptr) {
    free_slot(slot);
  } else if (slot.granted) {
    send_chunk(slot);
  } else {
    slot.stage = SendSlot::Stage::gathered;
  }
}

void ChunkSender::send_chunk(SendSlot& slot) {
  InboundLink& link = links_->at(slot.flow.link);
  SendFlow& flow = link.flows.at(slot.flow.transfer);
  slot.stage = SendSlot::Stage::sending;
  // A lent chunk waits for the receiver's scatter, which may be slow without the link being so.
  if (lends_chunks(slot.lane)) {
    ++link.lent_chunks;
  } else {
    link.watchdog.chunk_started(state_->now);
  }
  ++flow.running_operations;
  flow.entry->stats.count_chunk();
  ArenaRegion filled = slot.region;
  if (slot.packed_size > 0)
    flow.entry->stats.count_packed(std::exchange(filled.bytes, slot.packed_size));
  state_->emit(action::SendChunk{.operation = slots_.operation_of(slot),
                                 .link = slot.flow.link,
                                 .lane = slot.lane,
                                 .tag = {.transfer = slot.flow.transfer, .index = slot.index},
                                 .region = filled});
}

FlowId ChunkSender::send_ended(OperationId operation) {
  SendSlot& slot = slots_.at(operation);
  record_progress(slot.flow);
  if (InboundLink* link = find_in(*links_, slot.flow.link)) {
    if (lends_chunks(slot.lane)) {
      --link->lent_chunks;
    } else {
      link->watchdog.chunk_ended(state_->now);
    }
  }
  free_slot(slot);
  return slot.flow;
}

void ChunkSender::discard_gathered(FlowId id) {
  for (SendSlot& slot : slots_) {
    if (slot.stage == SendSlot::Stage::gathered && slot.flow == id) free_slot(slot);
  }
}

/// Records that one of a flow's operations has ended. Returns the flow, or null if it has ended.
SendFlow* ChunkSender::record_progress(FlowId id) {
  SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr) return nullptr;
  --flow->running_operations;
  flow->last_progress = state_->now;
  return flow;
}

void ChunkSender::free_slot(SendSlot& slot) {
  slot.stage = SendSlot::Stage::free;
  state_->credits.release(slot.region);
  if (SendFlow* flow = find_flow(*links_, slot.flow)) {
    flow->held_bytes -= slot.region.bytes;
    flow->entry->stats.release_staging(slot.region.bytes);
  }
}

}  // namespace kvferry::detail
