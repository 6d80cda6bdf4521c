// What a sender does with its blocks: chunks from their pull to their end, and checksums.
#include <algorithm>
#include <bit>
#include <span>

#include "transfer/protocol/sender.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kMinChunkBytes = 64;
// What may be gathered before it is granted, of all readers together: so many chunks, with the
// bytes of so many of the largest. A grant then finds its chunk ready, and processes that share a
// GPU take fewer turns on it.
constexpr std::uint32_t kMaxChunksAhead = 10;
constexpr std::uint64_t kMaxFullChunksAhead = 3;

}  // namespace

/// Returns their bytes.
std::uint64_t Sender::require_on_offer(const std::vector<Box>& boxes, const SendEntry& entry) {
  const std::uint64_t bytes = require_within_span(boxes, *entry.send->span);
  require(covers(entry.ready, boxes, *entry.send->span), "it asks for cells that are not ready");
  return bytes;
}

void Sender::on(LinkId /*id*/, InboundLink& link, const message::Pull& pull) {
  SendFlow* reader = find_in(link.readers, pull.transfer);
  if (reader == nullptr) return;
  require(reader->entry->send && reader->granted == reader->pulled && !reader->done,
          "a pull must follow an offer, or the last grant of the pull before");
  const SpanData& span = *reader->entry->send->span;
  require(!pull.boxes.empty(), "a pull is for no cells");
  reader->bytes += require_on_offer(pull.boxes, *reader->entry);
  require(reader->bytes <= span.bytes, "it asks for more than is on offer");
  const Memory memory = staging_memory(span.cache->device, pull.through_device);
  require(std::has_single_bit(pull.chunk_bytes) && pull.chunk_bytes >= kMinChunkBytes &&
              pull.chunk_bytes <= state_->credits.sizes(memory.kind).chunk_bytes,
          "chunks of ", pull.chunk_bytes, " B do not fit the arena");
  reader->waves.push_back({.plan = std::make_shared<Plan>(Plan::gather(span, pull.boxes)),
                           .memory = memory,
                           .chunk_bytes = pull.chunk_bytes,
                           .first = reader->pulled});
  reader->pulled = reader->waves.back().end();
  reader->last_progress = state_->now;
}

void Sender::on(LinkId id, InboundLink& link, const message::Grant& grant) {
  SendFlow* reader = find_in(link.readers, grant.transfer);
  if (reader == nullptr) return;
  require(reader->granted < std::min(reader->pulled, reader->started + kChunkSlots),
          "a grant is for no chunk");
  const FlowId flow{.link = id, .transfer = grant.transfer};
  const std::uint64_t index = reader->granted++;
  for (SendSlot& slot : std::span(slots_).first<kChunkSlots>()) {
    if (slot.stage == SendSlot::Stage::free || slot.flow != flow || slot.index != index) continue;
    slot.granted = true;
    if (slot.stage == SendSlot::Stage::gathered) transmit(slot);
  }
  last_served_ = flow;
  if (reader->started < reader->granted && !std::exchange(reader->queued, true))
    chunk_queue_.push(flow, reader->waves.front().bytes());
}

void Sender::on(LinkId id, InboundLink& link, const message::Done& done) {
  SendFlow* reader = find_in(link.readers, done.transfer);
  if (reader == nullptr) return;
  require(reader->entry->send && !reader->done, "it is done with what is not on offer");
  require(!state_->options.checksum || !done.checked.empty() ||
              (reader->bytes == 0 && done.direct_bytes == 0),
          "it has left out the checksum");
  reader->checked_bytes = require_on_offer(done.checked, *reader->entry);
  reader->done = done;
  if (reader->entry->whole) answer_done({.link = id, .transfer = done.transfer});
}

/// Only once all is ready: the last `ready` may bring `meta`, and a sender cannot know which cells
/// a receiver ends with.
void Sender::answer_done(FlowId flow) {
  const SendFlow* reader = find(flow);
  if (reader == nullptr || !reader->done) return;
  if (reader->done->checked.empty()) {
    confirm(flow, reader->done->direct_bytes);
  } else {
    sums_.push(flow, reader->checked_bytes);
  }
}

void Sender::start_queued_work() {
  sums_.run([this](FlowId flow) { return start_sum(flow); });
  const bool room = chunk_queue_.run([this](FlowId flow) { return take_turn(flow); });
  // Otherwise chunks that are gathered ahead would keep taking the room that a granted one needs.
  if (room && last_served_ && !chunk_queue_.holds(last_served_->link)) gather_ahead(*last_served_);
}

// Chunks that were gathered ahead do not count toward a share: their grants may be waiting for the
// very chunks that they would keep out.
TurnResult Sender::take_turn(FlowId flow) {
  SendFlow* reader = find(flow);
  if (reader == nullptr) return {};
  const Wave& wave = reader->waves.front();
  if (over_share(
          std::span<const SendSlot>(slots_).first<kChunkSlots>(),
          [&](const SendSlot& slot) { return slot.granted && slot.flow.link == flow.link; },
          {.memory = wave.memory, .bytes = wave.chunk(reader->started).size()},
          state_->credits.free_bytes(Role::sender, wave.memory))) {
    return {.blocked_by = TurnResult::BlockedBy::over_share};
  }
  if (!gather(flow, *reader)) return {.blocked_by = TurnResult::BlockedBy::no_room};
  reader->queued = reader->started < reader->granted;
  return {.requeue_bytes = reader->queued ? reader->waves.front().bytes() : 0};
}

// A receiver comes to its transfers in the order that it began them.
void Sender::gather_ahead(FlowId from) {
  InboundLink* link = find_in(links_, from.link);
  if (link == nullptr) return;
  std::uint32_t chunks = 0;
  std::uint64_t bytes = 0;
  for (const SendSlot& slot : std::span(slots_).first<kChunkSlots>()) {
    if (slot.stage == SendSlot::Stage::free || slot.granted) continue;
    ++chunks;
    bytes += slot.region.bytes;
  }
  auto next = link->readers.lower_bound(from.transfer);
  for (std::uint32_t seen = 0; seen < kChunkSlots && next != link->readers.end(); ++seen, ++next) {
    auto& [transfer, reader] = *next;
    while (reader.started < reader.pulled) {
      const Wave& wave = reader.waves.front();
      bytes += wave.chunk(reader.started).size();
      if (++chunks > kMaxChunksAhead ||
          bytes > kMaxFullChunksAhead * state_->credits.sizes(wave.memory.kind).chunk_bytes ||
          !gather({.link = from.link, .transfer = transfer}, reader)) {
        return;
      }
    }
  }
}

/// Starts the reader's next chunk, if there is room.
bool Sender::gather(FlowId flow, SendFlow& reader) {
  SendSlot* slot = first_free(std::span(slots_).first<kChunkSlots>());
  if (slot == nullptr) return false;
  const Wave& wave = reader.waves.front();
  const Chunk chunk = wave.chunk(reader.started);
  const bool granted = reader.started < reader.granted;
  Credits& credits = state_->credits;
  const auto region = granted ? credits.acquire(Role::sender, wave.memory, chunk.size())
                              : credits.acquire_shared(wave.memory, chunk.size());
  if (!region) return false;

  SendEntry& entry = *reader.entry;
  *slot = {.stage = SendSlot::Stage::gathering,
           .flow = flow,
           .index = reader.started++,
           .region = *region,
           .granted = granted,
           .entry = &entry};
  reader.held_bytes += region->bytes;
  ++reader.operations;
  entry.tally.hold(region->bytes);
  ++entry.kernels;
  ++entry.tally.stats.launches;
  state_->emit(action::RunPlan{.operation = operation_of(*slot),
                               .plan = wave.plan,
                               .chunk = chunk,
                               .device = entry.send->span->cache->device,
                               .region = region});
  if (reader.started == wave.end()) reader.waves.erase(reader.waves.begin());
  return true;
}

void Sender::transmit(SendSlot& slot) {
  InboundLink& link = links_.at(slot.flow.link);
  SendFlow& reader = link.readers.at(slot.flow.transfer);
  slot.stage = SendSlot::Stage::sending;
  link.watchdog.chunk_started(state_->now);
  ++reader.operations;
  ++reader.entry->tally.stats.chunks;
  state_->emit(action::SendChunk{.operation = operation_of(slot),
                                 .link = slot.flow.link,
                                 .tag = {.transfer = slot.flow.transfer, .index = slot.index},
                                 .region = slot.region});
}

TurnResult Sender::start_sum(FlowId flow) {
  SendFlow* reader = find(flow);
  if (reader == nullptr) return {};
  SendSlot* slot = first_free(std::span(slots_).last<kKernelSlots>());
  if (slot == nullptr) return {.blocked_by = TurnResult::BlockedBy::no_room};
  SendEntry& entry = *reader->entry;
  const SpanData& span = *entry.send->span;
  std::shared_ptr<const Plan> plan;
  try {
    plan = std::make_shared<Plan>(Plan::gather(span, reader->done->checked));
  } catch (const Error& error) {
    abort(flow, error);
    return {};
  }
  *slot = {.stage = SendSlot::Stage::summing, .flow = flow, .entry = &entry};
  ++reader->operations;
  ++entry.kernels;
  ++entry.tally.stats.launches;
  state_->emit(action::ComputeChecksum{
      .operation = operation_of(*slot), .plan = std::move(plan), .device = span.cache->device});
  return {};
}

OperationId Sender::operation_of(const SendSlot& slot) const {
  return {.role = Role::sender, .slot = static_cast<std::uint32_t>(&slot - slots_.data())};
}

void Sender::operation_ended(const event::OperationEnded& ended) {
  SendSlot& slot = slots_.at(ended.operation.slot);
  if (SendFlow* reader = find(slot.flow)) {
    --reader->operations;
    reader->last_progress = state_->now;
  }
  if (slot.stage == SendSlot::Stage::sending) {
    if (InboundLink* link = find_in(links_, slot.flow.link))
      link->watchdog.chunk_ended(state_->now);
    free_slot(slot);
    if (ended.error) abort(slot.flow, *ended.error);
    return;
  }
  SendEntry& entry = *std::exchange(slot.entry, nullptr);
  if (ended.error) end(entry, *ended.error);
  if (slot.stage == SendSlot::Stage::gathering) {
    gathered(slot);
  } else {
    summed(slot, ended.checksum);
  }
  --entry.kernels;
  finish_if_done(entry);
}

void Sender::gathered(SendSlot& slot) {
  if (find(slot.flow) == nullptr) {
    free_slot(slot);
  } else if (slot.granted) {
    transmit(slot);
  } else {
    slot.stage = SendSlot::Stage::gathered;
  }
}

void Sender::summed(SendSlot& slot, std::uint64_t checksum) {
  slot.stage = SendSlot::Stage::free;
  const SendFlow* reader = find(slot.flow);
  if (reader == nullptr) return;
  if (checksum == reader->done->checksum) {
    confirm(slot.flow, reader->done->direct_bytes);
    return;
  }
  abort(
      slot.flow,
      {ErrorCode::mismatch,
       concat("the checksum is ", std::hex, checksum, " at the source and ", reader->done->checksum,
              " at the destination: cells were damaged on the way, or written meanwhile")});
}

void Sender::free_slot(SendSlot& slot) {
  slot.stage = SendSlot::Stage::free;
  state_->credits.release(slot.region);
  if (SendFlow* reader = find(slot.flow)) {
    reader->held_bytes -= slot.region.bytes;
    reader->entry->tally.release(slot.region.bytes);
  }
}

}  // namespace kvferry::detail
