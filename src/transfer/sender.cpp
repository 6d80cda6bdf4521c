#include "transfer/sender.hpp"

#include <algorithm>
#include <bit>
#include <iterator>

namespace kvferry::detail {
namespace {

// How long it is remembered that receivers are done with a key that has not been sent.
constexpr Duration kUnsentLifetime = std::chrono::minutes(5);
constexpr std::uint64_t kLeastChunkBytes = 64;
// The chunks, of all readers together, that may be gathered before they are granted. A grant then
// finds its chunk ready, and processes that share a GPU take fewer turns on it.
constexpr std::ptrdiff_t kMostAhead = 3;

}  // namespace

void Sender::start(event::Send send) {
  const Entry* known = find_in(entries_, send.key);
  if (known != nullptr && known->send) {
    ground_->act(action::Finish{
        .id = send.id,
        .stats = {},
        .error = Error(ErrorCode::invalid_argument, concat("key '", send.key, "' is in use"))});
    return;
  }
  Entry& entry = entry_of(send.key);
  entry.tally = Tally(ground_->now);
  entry.expires = ground_->now + send.ttl;
  ground_->tick_by(entry.expires);
  sends_[send.id] = &entry;
  entry.send = std::move(send);
  offer_to_waiting(entry);
  settle(entry);
}

void Sender::stream_reached(TransferId id) {
  if (Entry** entry = find_in(sends_, id)) {
    (*entry)->send->ready = true;
    offer_to_waiting(**entry);
  }
}

void Sender::cancel(TransferId id, const Error& cause) {
  if (Entry** entry = find_in(sends_, id)) end(**entry, cause);
}

void Sender::close(const Error& cause) {
  for (const TransferId id : keys_of(sends_)) cancel(id, cause);
  for (const LinkId link : keys_of(links_)) {
    drop(link, cause);
    ground_->hang_up(link, {ErrorCode::peer_lost, cause.what()});
  }
}

void Sender::accept(LinkId link, std::string peer) {
  links_[link].peer = std::move(peer);
  links_[link].watch.since = ground_->now;
}

void Sender::hear(LinkId link, Message message) {
  Link* from = find_in(links_, link);
  if (from == nullptr) return;
  require(from->watch.greeted != std::holds_alternative<message::Hello>(message),
          "a link starts with one greeting");
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { on(link, *from, body); }) {
          on(link, *from, body);
        } else {
          fail(ErrorCode::invalid_argument, "only a sender may say that");
        }
      },
      message);
}

void Sender::on(LinkId id, Link& link, const message::Hello& hello) {
  require_match(hello.secret == ground_->options.secret, "the two agents' secrets differ");
  link.watch.greeted = true;
  ground_->keep_pace_with(hello.timeout_ms);
  ground_->say(id, message::Welcome{ground_->timeout_ms()});
}

void Sender::on(LinkId id, Link& link, const message::Ask& ask) {
  require(ask.transfer > link.last_asked, "transfer ids must rise");
  link.last_asked = ask.transfer;
  Entry* entry = nullptr;
  try {
    entry = &admit(ask.key, ask.receivers);
  } catch (const Error& error) {
    ground_->say(
        id, message::Abort{.transfer = ask.transfer, .code = error.code(), .reason = error.what()});
    return;
  }
  link.readers[ask.transfer].entry = entry;
  entry->readers.push_back({.link = id, .transfer = ask.transfer});
  if (entry->send && entry->send->ready) offer(entry->readers.back());
}

void Sender::on(LinkId /*id*/, Link& /*link*/, const message::Decline& decline) {
  Entry* entry = nullptr;
  try {
    entry = &admit(decline.key, decline.receivers);
  } catch (const Error&) {
    return;  // There is nothing left to free, and nobody waits for an answer.
  }
  ++entry->finished;
  settle(*entry);
}

void Sender::on(LinkId /*id*/, Link& link, const message::Pull& pull) {
  Reader* reader = find_in(link.readers, pull.transfer);
  if (reader == nullptr) return;
  require(reader->offered && !reader->plan, "a pull must follow an offer, once");
  const SpanData& span = *reader->entry->send->span;
  reader->bytes = require_within_span(pull.boxes, span);
  reader->memory = staging_memory(span.cache->device, pull.through_device);
  require(std::has_single_bit(pull.chunk_bytes) && pull.chunk_bytes >= kLeastChunkBytes &&
              pull.chunk_bytes <= ground_->credits.sizes(reader->memory.kind).chunk_bytes,
          "chunks of ", pull.chunk_bytes, " B do not fit the arena");
  reader->chunk_bytes = pull.chunk_bytes;
  reader->plan = std::make_shared<Plan>(Plan::gather(span, pull.boxes));
  reader->heard = ground_->now;
}

void Sender::on(LinkId id, Link& link, const message::Grant& grant) {
  Reader* reader = find_in(link.readers, grant.transfer);
  if (reader == nullptr) return;
  require(reader->plan && reader->granted < reader->plan->chunk_count(reader->chunk_bytes),
          "a grant is for no chunk");
  const FlowId flow{.link = id, .transfer = grant.transfer};
  const std::uint64_t index = reader->granted++;
  for (Slot& slot : slots_) {
    if (slot.stage == Slot::Stage::gathered && slot.flow == flow && slot.index == index)
      transmit(slot);
  }
  last_served_ = flow;
  if (reader->started < reader->granted && !std::exchange(reader->has_turn, true))
    turns_.push(flow);
}

// A reader that is still here has never been told to abort, so the blocks were held throughout.
void Sender::on(LinkId id, Link& link, const message::Done& done) {
  const Reader* reader = find_in(link.readers, done.transfer);
  if (reader == nullptr) return;
  require(reader->offered, "it is done with what was not offered");
  ground_->say(id, message::Confirm{done.transfer});
  reader->entry->tally.add_bytes("staged", reader->bytes);
  reader->entry->tally.add_bytes("direct", done.direct_bytes);
  release({.link = id, .transfer = done.transfer}, {});
}

void Sender::on(LinkId id, Link& /*link*/, const message::Pass& pass) {
  release({.link = id, .transfer = pass.transfer}, {});
}

void Sender::on(LinkId id, Link& /*link*/, const message::Abort& abort) {
  release({.link = id, .transfer = abort.transfer},
          Error(abort.code, "the receiver gave up: " + abort.reason));
}

void Sender::on(LinkId /*id*/, Link& link, const message::Beat& beat) {
  for (const TransferId transfer : beat.transfers) {
    if (Reader* reader = find_in(link.readers, transfer)) reader->heard = ground_->now;
  }
}

Sender::Reader* Sender::find(FlowId flow) {
  Link* link = find_in(links_, flow.link);
  return link == nullptr ? nullptr : find_in(link->readers, flow.transfer);
}

Sender::Entry& Sender::entry_of(const std::string& key) {
  const auto [found, fresh] = entries_.try_emplace(key);
  if (fresh) {
    found->second.key = key;
    found->second.expires = ground_->now + kUnsentLifetime;
  }
  return found->second;
}

/// The entry that one more receiver may join, or an error for that receiver.
Sender::Entry& Sender::admit(const std::string& key, int receivers) {
  require_within(std::ssize(key), 1, kMaxKeyBytes, "the length of the key");
  require_within(receivers, 1, kMaxReceivers, "receivers");
  const Entry* known = find_in(entries_, key);
  if (const Error* late = ended_.find(key);
      late != nullptr && (known == nullptr || known->ending)) {
    throw Error(*late);
  }
  Entry& entry = entry_of(key);
  require_match(!entry.ending, "its send has ended");
  if (entry.receivers == 0) entry.receivers = receivers;
  require_match(receivers == entry.receivers, "receivers is ", receivers,
                ", but an earlier receiver of this key said ", entry.receivers);
  require_match(entry.finished + std::ssize(entry.readers) < receivers, "receivers is ", receivers,
                ", and that many have come already");
  return entry;
}

void Sender::offer_to_waiting(Entry& entry) {
  if (!entry.send->ready) return;
  for (const FlowId flow : entry.readers) offer(flow);
}

void Sender::offer(FlowId flow) {
  Link& link = links_.at(flow.link);
  Reader& reader = link.readers.at(flow.transfer);
  const event::Send& send = *reader.entry->send;
  const CachePtr& cache = send.span->cache;
  if (link.described.emplace(cache->id, cache).second) {
    ground_->say(
        flow.link,
        message::Describe{.cache = cache->id, .description = *cache, .exported = *send.exported});
  }
  ground_->say(flow.link,
               message::Offer{
                   .transfer = flow.transfer,
                   .cache = cache->id,
                   .span = *send.span,
                   .host_chunk_bytes = ground_->credits.sizes(Memory::Kind::host).chunk_bytes,
                   .device_chunk_bytes = ground_->credits.sizes(Memory::Kind::device).chunk_bytes});
  reader.offered = true;
  reader.heard = ground_->now;
  reader.entry->tally.begin_moving(ground_->now);
}

void Sender::abort(FlowId flow, const Error& error) {
  if (find(flow) == nullptr) return;
  ground_->say(
      flow.link,
      message::Abort{.transfer = flow.transfer, .code = error.code(), .reason = error.what()});
  release(flow, error);
}

/// One receiver is done with its key, for better or worse. The others go on.
void Sender::release(FlowId flow, const std::optional<Error>& error) {
  const Reader* reader = find(flow);
  if (reader == nullptr) return;
  const Link& link = links_.at(flow.link);
  Entry& entry = *reader->entry;
  if (error && !entry.error) {
    entry.error.emplace(error->code(),
                        concat("send of '", entry.key, "' to ", link.peer, ": ", error->what()));
  }
  forget(flow);
  std::erase(entry.readers, flow);
  ++entry.finished;
  settle(entry);
}

/// Erases a reader. Its chunks that are in an operation stay until that ends.
void Sender::forget(FlowId flow) {
  for (Slot& slot : slots_) {
    if (slot.stage == Slot::Stage::gathered && slot.flow == flow) free_slot(slot);
  }
  const Reader reader = std::move(links_.at(flow.link).readers.extract(flow.transfer).mapped());
  reader.entry->tally.release(reader.held_bytes);
}

/// Finishes the send if its time has come. The entry may be gone afterwards.
void Sender::settle(Entry& entry) {
  if (!entry.send) {
    entry.expires = ground_->now + kUnsentLifetime;
    return;
  }
  if (!entry.ending && entry.receivers > 0 && entry.finished == entry.receivers) {
    entry.ending = true;
    ended_.insert(entry.key, {ErrorCode::mismatch,
                              concat("keys are single-use, and this one's send has ended: its ",
                                     entry.receivers, " receiver(s) came already")});
  }
  if (!entry.ending || entry.gathers > 0) return;
  ground_->act(action::Finish{.id = entry.send->id,
                              .stats = entry.tally.close(ground_->now),
                              .error = std::move(entry.error)});
  sends_.erase(entry.send->id);
  entries_.erase(entries_.find(entry.key));
}

void Sender::end(Entry& entry, const Error& cause) {
  if (entry.ending) return;
  entry.ending = true;
  const Error told(cause.code(), concat("the sender gave up: ", cause.what()));
  ended_.insert(entry.key, told);
  const std::string who = entry.receivers == 0 ? "no receiver had come"
                                               : concat(entry.finished, " of ", entry.receivers,
                                                        " receivers had finished");
  if (!entry.error) {
    entry.error.emplace(cause.code(),
                        concat("send of '", entry.key, "': ", cause.what(), "; ", who));
  }
  for (const FlowId flow : std::exchange(entry.readers, {})) {
    ground_->say(
        flow.link,
        message::Abort{.transfer = flow.transfer, .code = told.code(), .reason = told.what()});
    forget(flow);
  }
  settle(entry);
}

void Sender::drop(LinkId link, const Error& error) {
  const Link* lost = find_in(links_, link);
  if (lost == nullptr) return;
  for (const TransferId transfer : keys_of(lost->readers)) {
    release({.link = link, .transfer = transfer}, error);
  }
  links_.erase(link);
}

void Sender::pump() {
  while (!turns_.empty()) {
    const FlowId flow = turns_.front();
    Reader* reader = find(flow);
    if (reader != nullptr && !gather(flow, *reader)) return;
    turns_.pop();
    if (reader == nullptr) continue;
    reader->has_turn = reader->started < reader->granted;
    if (reader->has_turn) turns_.push(flow);
  }
  if (last_served_) gather_ahead(*last_served_);
}

void Sender::gather_ahead(FlowId flow) {
  Reader* reader = find(flow);
  if (reader == nullptr) return;
  std::ptrdiff_t ahead = std::ranges::count_if(slots_, [this](const Slot& slot) {
    const Reader* owner = slot.stage == Slot::Stage::free ? nullptr : find(slot.flow);
    return owner != nullptr && slot.index >= owner->granted;
  });
  const std::uint64_t chunks = reader->plan->chunk_count(reader->chunk_bytes);
  while (ahead < kMostAhead && reader->started < chunks && gather(flow, *reader)) ++ahead;
}

/// Starts the reader's next chunk, if there is room.
bool Sender::gather(FlowId flow, Reader& reader) {
  auto* slot = std::ranges::find(slots_, Slot::Stage::free, &Slot::stage);
  if (slot == slots_.end()) return false;
  const Chunk chunk = reader.plan->chunk(reader.started, reader.chunk_bytes);
  Credits& credits = ground_->credits;
  const auto region = reader.started < reader.granted
                          ? credits.take(Role::sender, reader.memory, chunk.size())
                          : credits.take_spare(reader.memory, chunk.size());
  if (!region) return false;

  Entry& entry = *reader.entry;
  *slot = {.stage = Slot::Stage::gathering,
           .flow = flow,
           .index = reader.started++,
           .region = *region,
           .entry = &entry};
  reader.held_bytes += region->bytes;
  ++reader.operations;
  entry.tally.hold(region->bytes);
  ++entry.gathers;
  ++entry.tally.stats.launches;
  ground_->act(action::RunPlan{.operation = operation_of(*slot),
                               .plan = reader.plan,
                               .chunk = chunk,
                               .device = entry.send->span->cache->device,
                               .region = region});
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

OperationId Sender::operation_of(const Slot& slot) const {
  return {.role = Role::sender, .slot = static_cast<std::uint32_t>(&slot - slots_.data())};
}

void Sender::operation_ended(std::uint32_t slot, const std::optional<Error>& error) {
  Slot& ended = slots_.at(slot);
  if (Reader* reader = find(ended.flow)) {
    --reader->operations;
    reader->heard = ground_->now;
  }
  if (ended.stage == Slot::Stage::gathering) {
    gathered(ended, error);
    return;
  }
  if (Link* link = find_in(links_, ended.flow.link)) link->watch.chunk_ended(ground_->now);
  free_slot(ended);
  if (error) abort(ended.flow, *error);
}

void Sender::gathered(Slot& slot, const std::optional<Error>& error) {
  Entry& entry = *std::exchange(slot.entry, nullptr);
  if (error) end(entry, *error);
  const Reader* reader = find(slot.flow);
  if (reader == nullptr) {
    free_slot(slot);
  } else if (slot.index < reader->granted) {
    transmit(slot);
  } else {
    slot.stage = Slot::Stage::gathered;
  }
  --entry.gathers;
  settle(entry);
}

void Sender::free_slot(Slot& slot) {
  slot.stage = Slot::Stage::free;
  ground_->credits.give_back(slot.region);
  if (Reader* reader = find(slot.flow)) {
    reader->held_bytes -= slot.region.bytes;
    reader->entry->tally.release(slot.region.bytes);
  }
}

bool Sender::tick() {
  std::erase_if(entries_, [&](const auto& item) {
    const Entry& entry = item.second;
    return !entry.send && entry.readers.empty() && entry.expires <= ground_->now;
  });
  for (const TransferId id : keys_of(sends_)) {
    Entry& entry = *sends_.at(id);
    if (entry.expires > ground_->now) {
      ground_->tick_by(entry.expires);
    } else {
      end(entry, {ErrorCode::timeout,
                  concat("the offer expired after its ttl of ", seconds(entry.send->ttl), " s")});
    }
  }
  bool watching = false;
  for (const LinkId link : keys_of(links_)) watching |= tick_link(link);
  return watching || !entries_.empty();
}

bool Sender::tick_link(LinkId id) {
  Link& link = links_.at(id);
  if (const auto error = link.watch.check(*ground_)) {
    drop(id, *error);
    ground_->hang_up(id, *error);
    return false;
  }
  message::Beat beat;
  for (const TransferId transfer : keys_of(link.readers)) {
    const Reader& reader = link.readers.at(transfer);
    if (!reader.entry->send) continue;  // How long to wait for a send is the receiver's decision.
    if (!reader.waits_for_peer()) {
      beat.transfers.push_back(transfer);
    } else if (ground_->stalled_since(reader.heard)) {
      abort({.link = id, .transfer = transfer}, ground_->stall("the receiver made no progress"));
    }
  }
  if (!beat.transfers.empty()) ground_->say(id, std::move(beat));
  // A mapped cache's memory stays allocated until the peer lets go of it.
  std::erase_if(link.described, [&](const auto& cache) {
    const bool gone = cache.second.expired();
    if (gone) ground_->say(id, message::Forget{cache.first});
    return gone;
  });
  return link.watch.waiting() || !link.described.empty();
}

bool Sender::idle() const {
  return sends_.empty() && std::ranges::all_of(slots_, [](const Slot& slot) {
           return slot.stage == Slot::Stage::free;
         });
}

}  // namespace kvferry::detail
