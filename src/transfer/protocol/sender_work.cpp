// What a sender does with its blocks: chunks from their pull to their end, and checksums.
#include <algorithm>
#include <bit>
#include <span>

#include "transfer/protocol/sender.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kLeastChunkBytes = 64;
// What may be gathered before it is granted, of all readers together: so many chunks, with the
// bytes of so many of the largest. A grant then finds its chunk ready, and processes that share a
// GPU take fewer turns on it.
constexpr std::uint32_t kMostAhead = 10;
constexpr std::uint64_t kMostLargestAhead = 3;

}  // namespace

/// Returns their bytes.
std::uint64_t Sender::require_on_offer(const std::vector<Box>& boxes, const Entry& entry) {
  const std::uint64_t bytes = require_within_span(boxes, *entry.send->span);
  require(covers(entry.ready, boxes, *entry.send->span), "it asks for cells that are not ready");
  return bytes;
}

void Sender::on(LinkId /*id*/, Link& link, const message::Pull& pull) {
  Reader* reader = find_in(link.readers, pull.transfer);
  if (reader == nullptr) return;
  require(reader->entry->send && reader->granted == reader->pulled && !reader->done,
          "a pull must follow an offer, or the last grant of the pull before");
  const SpanData& span = *reader->entry->send->span;
  require(!pull.boxes.empty(), "a pull is for no cells");
  reader->bytes += require_on_offer(pull.boxes, *reader->entry);
  require(reader->bytes <= span.bytes, "it asks for more than is on offer");
  const Memory memory = staging_memory(span.cache->device, pull.through_device);
  require(std::has_single_bit(pull.chunk_bytes) && pull.chunk_bytes >= kLeastChunkBytes &&
              pull.chunk_bytes <= ground_->credits.sizes(memory.kind).chunk_bytes,
          "chunks of ", pull.chunk_bytes, " B do not fit the arena");
  reader->waves.push_back({.plan = std::make_shared<Plan>(Plan::gather(span, pull.boxes)),
                           .memory = memory,
                           .chunk_bytes = pull.chunk_bytes,
                           .first = reader->pulled});
  reader->pulled = reader->waves.back().end();
  reader->heard = ground_->now;
}

void Sender::on(LinkId id, Link& link, const message::Grant& grant) {
  Reader* reader = find_in(link.readers, grant.transfer);
  if (reader == nullptr) return;
  require(reader->granted < std::min(reader->pulled, reader->started + kChunkSlots),
          "a grant is for no chunk");
  const FlowId flow{.link = id, .transfer = grant.transfer};
  const std::uint64_t index = reader->granted++;
  for (Slot& slot : std::span(slots_).first<kChunkSlots>()) {
    if (slot.stage == Slot::Stage::free || slot.flow != flow || slot.index != index) continue;
    slot.granted = true;
    if (slot.stage == Slot::Stage::gathered) transmit(slot);
  }
  last_served_ = flow;
  if (reader->started < reader->granted && !std::exchange(reader->has_turn, true))
    rota_.push(flow, reader->waves.front().bytes());
}

void Sender::on(LinkId id, Link& link, const message::Done& done) {
  Reader* reader = find_in(link.readers, done.transfer);
  if (reader == nullptr) return;
  require(reader->entry->send && !reader->done, "it is done with what is not on offer");
  require(!ground_->options.checksum || !done.checked.empty() ||
              (reader->bytes == 0 && done.direct_bytes == 0),
          "it has left out the checksum");
  reader->checked_bytes = require_on_offer(done.checked, *reader->entry);
  reader->done = done;
  if (reader->entry->whole) answer_done({.link = id, .transfer = done.transfer});
}

/// Only once all is ready: the last `ready` may bring `meta`, and a sender cannot know which cells
/// a receiver ends with.
void Sender::answer_done(FlowId flow) {
  const Reader* reader = find(flow);
  if (reader == nullptr || !reader->done) return;
  if (reader->done->checked.empty()) {
    confirm(flow, reader->done->direct_bytes);
  } else {
    sums_.push(flow, reader->checked_bytes);
  }
}

void Sender::pump() {
  sums_.run([this](FlowId flow) { return start_sum(flow); });
  const bool room = rota_.run([this](FlowId flow) { return take_turn(flow); });
  // Otherwise chunks that are gathered ahead would keep taking the room that a granted one needs.
  if (room && last_served_ && !rota_.holds(last_served_->link)) gather_ahead(*last_served_);
}

// Chunks that were gathered ahead do not count toward a share: their grants may be waiting for the
// very chunks that they would keep out.
Turn Sender::take_turn(FlowId flow) {
  Reader* reader = find(flow);
  if (reader == nullptr) return {};
  const Wave& wave = reader->waves.front();
  if (over_share(
          std::span<const Slot>(slots_).first<kChunkSlots>(),
          [&](const Slot& slot) { return slot.granted && slot.flow.link == flow.link; },
          {.memory = wave.memory, .bytes = wave.chunk(reader->started).size()},
          ground_->credits.room(Role::sender, wave.memory))) {
    return {.hitch = Turn::Hitch::over_share};
  }
  if (!gather(flow, *reader)) return {.hitch = Turn::Hitch::no_room};
  reader->has_turn = reader->started < reader->granted;
  return {.bytes = reader->has_turn ? reader->waves.front().bytes() : 0};
}

// A receiver comes to its transfers in the order that it began them.
void Sender::gather_ahead(FlowId from) {
  Link* link = find_in(links_, from.link);
  if (link == nullptr) return;
  std::uint32_t chunks = 0;
  std::uint64_t bytes = 0;
  for (const Slot& slot : std::span(slots_).first<kChunkSlots>()) {
    if (slot.stage == Slot::Stage::free || slot.granted) continue;
    ++chunks;
    bytes += slot.region.bytes;
  }
  auto next = link->readers.lower_bound(from.transfer);
  for (std::uint32_t seen = 0; seen < kChunkSlots && next != link->readers.end(); ++seen, ++next) {
    auto& [transfer, reader] = *next;
    while (reader.started < reader.pulled) {
      const Wave& wave = reader.waves.front();
      bytes += wave.chunk(reader.started).size();
      if (++chunks > kMostAhead ||
          bytes > kMostLargestAhead * ground_->credits.sizes(wave.memory.kind).chunk_bytes ||
          !gather({.link = from.link, .transfer = transfer}, reader)) {
        return;
      }
    }
  }
}

/// Starts the reader's next chunk, if there is room.
bool Sender::gather(FlowId flow, Reader& reader) {
  Slot* slot = first_free(std::span(slots_).first<kChunkSlots>());
  if (slot == nullptr) return false;
  const Wave& wave = reader.waves.front();
  const Chunk chunk = wave.chunk(reader.started);
  const bool granted = reader.started < reader.granted;
  Credits& credits = ground_->credits;
  const auto region = granted ? credits.take(Role::sender, wave.memory, chunk.size())
                              : credits.take_spare(wave.memory, chunk.size());
  if (!region) return false;

  Entry& entry = *reader.entry;
  *slot = {.stage = Slot::Stage::gathering,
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
  ground_->act(action::RunPlan{.operation = operation_of(*slot),
                               .plan = wave.plan,
                               .chunk = chunk,
                               .device = entry.send->span->cache->device,
                               .region = region});
  if (reader.started == wave.end()) reader.waves.erase(reader.waves.begin());
  return true;
}

void Sender::transmit(Slot& slot) {
  Link& link = links_.at(slot.flow.link);
  Reader& reader = link.readers.at(slot.flow.transfer);
  slot.stage = Slot::Stage::sending;
  link.watch.chunk_started(ground_->now);
  ++reader.operations;
  ++reader.entry->tally.stats.chunks;
  ground_->act(action::SendChunk{.operation = operation_of(slot),
                                 .link = slot.flow.link,
                                 .tag = {.transfer = slot.flow.transfer, .index = slot.index},
                                 .region = slot.region});
}

Turn Sender::start_sum(FlowId flow) {
  Reader* reader = find(flow);
  if (reader == nullptr) return {};
  Slot* slot = first_free(std::span(slots_).last<kKernelSlots>());
  if (slot == nullptr) return {.hitch = Turn::Hitch::no_room};
  Entry& entry = *reader->entry;
  const SpanData& span = *entry.send->span;
  std::shared_ptr<const Plan> plan;
  try {
    plan = std::make_shared<Plan>(Plan::gather(span, reader->done->checked));
  } catch (const Error& error) {
    abort(flow, error);
    return {};
  }
  *slot = {.stage = Slot::Stage::summing, .flow = flow, .entry = &entry};
  ++reader->operations;
  ++entry.kernels;
  ++entry.tally.stats.launches;
  ground_->act(action::SumCells{
      .operation = operation_of(*slot), .plan = std::move(plan), .device = span.cache->device});
  return {};
}

OperationId Sender::operation_of(const Slot& slot) const {
  return {.role = Role::sender, .slot = static_cast<std::uint32_t>(&slot - slots_.data())};
}

void Sender::operation_ended(const event::OperationEnded& ended) {
  Slot& slot = slots_.at(ended.operation.slot);
  if (Reader* reader = find(slot.flow)) {
    --reader->operations;
    reader->heard = ground_->now;
  }
  if (slot.stage == Slot::Stage::sending) {
    if (Link* link = find_in(links_, slot.flow.link)) link->watch.chunk_ended(ground_->now);
    free_slot(slot);
    if (ended.error) abort(slot.flow, *ended.error);
    return;
  }
  Entry& entry = *std::exchange(slot.entry, nullptr);
  if (ended.error) end(entry, *ended.error);
  if (slot.stage == Slot::Stage::gathering) {
    gathered(slot);
  } else {
    summed(slot, ended.checksum);
  }
  --entry.kernels;
  settle(entry);
}

void Sender::gathered(Slot& slot) {
  if (find(slot.flow) == nullptr) {
    free_slot(slot);
  } else if (slot.granted) {
    transmit(slot);
  } else {
    slot.stage = Slot::Stage::gathered;
  }
}

void Sender::summed(Slot& slot, std::uint64_t checksum) {
  slot.stage = Slot::Stage::free;
  const Reader* reader = find(slot.flow);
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

void Sender::free_slot(Slot& slot) {
  slot.stage = Slot::Stage::free;
  ground_->credits.give_back(slot.region);
  if (Reader* reader = find(slot.flow)) {
    reader->held_bytes -= slot.region.bytes;
    reader->entry->tally.release(slot.region.bytes);
  }
}

}  // namespace kvferry::detail
