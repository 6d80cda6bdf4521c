#include "transfer/protocol/sender.hpp"

#include <algorithm>
#include <iterator>

namespace kvferry::detail {

void Sender::start(event::Send send) {
  const SendEntry* known = find_in(entries_, send.key);
  if (known != nullptr && known->send) {
    state_->emit(action::Finish{
        .id = send.id,
        .stats = {},
        .error = Error(ErrorCode::invalid_argument, concat("key '", send.key, "' is in use"))});
    return;
  }
  SendEntry& entry = entry_of(send.key);
  entry.tally = StatsBuilder(state_->now);
  entry.expires = state_->now + send.ttl;
  entry.latest_expiry = state_->now + std::max(send.ttl, send.max_ttl);
  state_->tick_by(entry.expires);
  if (send.ready) entry.ready = Readiness::whole();
  entry.whole = !unready_layer(entry.ready, *send.span);
  sends_[send.id] = &entry;
  entry.send = std::move(send);
  for (const FlowId flow : entry.readers) offer(flow);
  finish_if_done(entry);
}

void Sender::make_ready(event::Ready ready) {
  SendEntry** found = find_in(sends_, ready.id);
  if (found == nullptr) return;
  SendEntry& entry = **found;
  entry.ready.merge(ready.more);
  const bool was_whole = std::exchange(entry.whole, !unready_layer(entry.ready, *entry.send->span));
  for (const FlowId flow : entry.readers) {
    state_->send(flow.link,
                 message::Ready{.transfer = flow.transfer, .more = ready.more, .meta = ready.meta});
    if (!was_whole) find(flow)->last_progress = state_->now;
    entry.tally.begin_moving(state_->now);
  }
  if (!ready.meta.empty()) entry.send->meta = std::move(ready.meta);
  if (was_whole || !entry.whole) return;
  for (const FlowId flow : std::vector(entry.readers)) answer_done(flow);
}

void Sender::cancel(TransferId id, const Error& cause) {
  if (SendEntry** entry = find_in(sends_, id)) end(**entry, cause);
}

void Sender::recall(const std::string& key) {
  SendEntry* entry = find_in(entries_, key);
  if (entry == nullptr || !entry->send || entry->renewed || entry->roll.receivers > 0) return;
  end(*entry, {ErrorCode::cancelled, "it was recalled"});
}

void Sender::close(const Error& cause) {
  for (const TransferId id : keys_of(sends_)) cancel(id, cause);
  for (const LinkId link : keys_of(links_)) {
    fail_link(link, cause, true);
    state_->disconnect(link, {ErrorCode::peer_lost, cause.what()});
  }
}

void Sender::accept(LinkId link, std::string peer) {
  links_[link].peer = std::move(peer);
  links_[link].watchdog = LinkWatchdog(state_->now);
  if (links_.size() <= state_->options.max_peers) return;
  const Error error(ErrorCode::invalid_argument,
                    concat("the source serves ", state_->options.max_peers,
                           " peers already, which is the limit"));
  fail_link(link, error);
  state_->disconnect(link, error);
}

void Sender::on_message(LinkId link, Message message) {
  InboundLink* from = find_in(links_, link);
  if (from == nullptr) return;
  from->watchdog.on_message(message, state_->now);
  require(from->watchdog.greeted() != std::holds_alternative<message::Hello>(message),
          "a link starts with one greeting");
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { this->on(link, *from, body); }) {
          on(link, *from, body);
        } else {
          fail(ErrorCode::invalid_argument, "only a sender may say that");
        }
      },
      message);
}

void Sender::on(LinkId id, InboundLink& link, const message::Hello& hello) {
  require_match(hello.secret == state_->options.secret, "the two agents' secrets differ");
  require_match(hello.nixl == state_->options.nixl, "the ", hello.nixl ? "receiver" : "sender",
                "'s transport is \"nixl\", and the other side's is not");
  link.watchdog.greet(*state_, hello.timeout_ms);
  state_->send(id, message::Welcome{state_->timeout_ms()});
}

void Sender::on(LinkId id, InboundLink& link, const message::Ask& ask) {
  require(ask.transfer > link.last_asked, "transfer ids must rise");
  require(link.readers.size() < state_->options.max_open_transfers, "it has more than ",
          state_->options.max_open_transfers, " receives open");
  link.last_asked = ask.transfer;
  SendEntry* entry = nullptr;
  try {
    entry = &admit(id, ask.key, ask.receivers);
  } catch (const Error& error) {
    state_->send(
        id, message::Abort{.transfer = ask.transfer, .code = error.code(), .reason = error.what()});
    return;
  }
  link.watchdog.transfer_started(state_->now);
  link.readers[ask.transfer].entry = entry;
  entry->readers.push_back({.link = id, .transfer = ask.transfer});
  if (entry->send) offer(entry->readers.back());
}

void Sender::on(LinkId id, InboundLink& /*link*/, const message::Decline& decline) {
  SendEntry* entry = nullptr;
  try {
    entry = &admit(id, decline.key, decline.receivers);
  } catch (const Error&) {
    return;  // There is nothing left to free, and nobody waits for an answer.
  }
  ++entry->roll.finished;
  finish_if_done(*entry);
}

void Sender::on(LinkId /*id*/, InboundLink& /*link*/, const message::Renew& renew) {
  SendEntry* entry = find_in(entries_, renew.key);
  if (entry == nullptr || !entry->send) return;
  entry->renewed = true;
  entry->expires = std::min(state_->now + entry->send->ttl, entry->latest_expiry);
}

void Sender::on(LinkId id, InboundLink& /*link*/, const message::Pass& pass) {
  release({.link = id, .transfer = pass.transfer}, {});
}

void Sender::on(LinkId id, InboundLink& /*link*/, const message::Abort& abort) {
  release({.link = id, .transfer = abort.transfer},
          Error(abort.code, "the receiver gave up: " + abort.reason));
}

void Sender::on(LinkId /*id*/, InboundLink& link, const message::Beat& beat) {
  for (const TransferId transfer : beat.transfers) {
    if (SendFlow* reader = find_in(link.readers, transfer)) reader->last_progress = state_->now;
  }
}

Sender::SendFlow* Sender::find(FlowId flow) {
  InboundLink* link = find_in(links_, flow.link);
  return link == nullptr ? nullptr : find_in(link->readers, flow.transfer);
}

Sender::SendEntry& Sender::entry_of(const std::string& key) {
  const auto [found, fresh] = entries_.try_emplace(key);
  if (fresh) {
    found->second.key = key;
    if (ReceiverCount* early = unsent_.find(key)) found->second.roll = std::exchange(*early, {});
  }
  return found->second;
}

/// The entry that one more receiver may join, or an error for that receiver.
Sender::SendEntry& Sender::admit(LinkId link, const std::string& key, int receivers) {
  require_within(std::ssize(key), 1, kMaxKeyBytes, "the length of the key");
  require_within(receivers, 1, kMaxReceivers, "receivers");
  const SendEntry* known = find_in(entries_, key);
  if (const Error* late = ended_.find(key);
      late != nullptr && (known == nullptr || known->ending)) {
    throw Error(*late);
  }
  require_match(known == nullptr || !known->ending, "its send has ended");
  const ReceiverCount* roll = known == nullptr ? unsent_.find(key) : &known->roll;
  if (roll != nullptr && roll->receivers != 0) {
    require_match(std::ranges::count(roll->links, link) == 0,
                  "keys are single-use, and this agent has received or declined this one already");
    require_match(receivers == roll->receivers, "receivers is ", receivers,
                  ", but an earlier receiver of this key said ", roll->receivers);
    require_match(roll->finished + (known == nullptr ? 0 : std::ssize(known->readers)) < receivers,
                  "receivers is ", receivers, ", and that many have come already");
  }
  SendEntry& entry = entry_of(key);
  entry.roll.receivers = receivers;
  entry.roll.links.push_back(link);
  return entry;
}

void Sender::offer(FlowId flow) {
  InboundLink& link = links_.at(flow.link);
  SendFlow& reader = link.readers.at(flow.transfer);
  SendEntry& entry = *reader.entry;
  const event::Send& send = *entry.send;
  const CachePtr& cache = send.span->cache;
  if (link.described.emplace(cache->id, cache).second) {
    state_->send(
        flow.link,
        message::Describe{.cache = cache->id, .description = *cache, .exported = *send.exported});
  }
  state_->send(
      flow.link,
      message::Offer{.transfer = flow.transfer,
                     .cache = cache->id,
                     .span = *send.span,
                     .host_chunk_bytes = state_->credits.sizes(Memory::Kind::host).chunk_bytes,
                     .device_chunk_bytes = state_->credits.sizes(Memory::Kind::device).chunk_bytes,
                     .ready = entry.ready,
                     .meta = send.meta,
                     .checksum = state_->options.checksum});
  reader.last_progress = state_->now;
  if (!entry.ready.empty()) entry.tally.begin_moving(state_->now);
}

// A reader that is still here has never been told to abort, so the blocks were held throughout.
void Sender::confirm(FlowId flow, std::uint64_t direct_bytes) {
  const SendFlow& reader = *find(flow);
  state_->send(flow.link, message::Confirm{flow.transfer});
  reader.entry->tally.add_bytes("staged", reader.bytes);
  reader.entry->tally.add_bytes("direct", direct_bytes);
  release(flow, {});
}

void Sender::abort(FlowId flow, const Error& error) {
  if (find(flow) == nullptr) return;
  state_->send(
      flow.link,
      message::Abort{.transfer = flow.transfer, .code = error.code(), .reason = error.what()});
  release(flow, error);
}

/// One receiver is done with its key, for better or worse. The others go on.
void Sender::release(FlowId flow, const std::optional<Error>& error) {
  const SendFlow* reader = find(flow);
  if (reader == nullptr) return;
  const InboundLink& link = links_.at(flow.link);
  SendEntry& entry = *reader->entry;
  if (error && !entry.roll.error) {
    entry.roll.error.emplace(
        error->code(), concat("send of '", entry.key, "' to ", link.peer, ": ", error->what()));
  }
  forget(flow);
  std::erase(entry.readers, flow);
  ++entry.roll.finished;
  finish_if_done(entry);
}

/// Erases a reader. Its chunks that are in an operation stay until that ends.
void Sender::forget(FlowId flow) {
  for (SendSlot& slot : slots_) {
    if (slot.stage == SendSlot::Stage::gathered && slot.flow == flow) free_slot(slot);
  }
  const SendFlow reader = std::move(links_.at(flow.link).readers.extract(flow.transfer).mapped());
  reader.entry->tally.release(reader.held_bytes);
}

/// Finishes the send if its time has come. The entry may be gone afterwards.
void Sender::finish_if_done(SendEntry& entry) {
  ReceiverCount& roll = entry.roll;
  if (!entry.send) {
    if (!entry.readers.empty()) return;
    unsent_.insert(entry.key, {});
    *unsent_.find(entry.key) = std::move(roll);
    entries_.erase(entries_.find(entry.key));
    return;
  }
  if (!entry.ending && roll.receivers > 0 && roll.finished == roll.receivers) {
    entry.ending = true;
    ended_.insert(entry.key, {ErrorCode::mismatch,
                              concat("keys are single-use, and this one's send has ended: its ",
                                     roll.receivers, " receiver(s) came already")});
  }
  if (!entry.ending || entry.kernels > 0) return;
  state_->emit(action::Finish{.id = entry.send->id,
                              .stats = entry.tally.close(state_->now),
                              .error = std::move(roll.error)});
  sends_.erase(entry.send->id);
  entries_.erase(entries_.find(entry.key));
}

void Sender::end(SendEntry& entry, const Error& cause) {
  if (entry.ending) return;
  entry.ending = true;
  const Error told(cause.code(), concat("the sender gave up: ", cause.what()));
  ended_.insert(entry.key, told);
  ReceiverCount& roll = entry.roll;
  std::string who = roll.receivers == 0
                        ? "no receiver had come"
                        : concat(roll.finished, " of ", roll.receivers, " receivers had finished");
  if (!entry.readers.empty())
    who += concat(", and ", links_.at(entry.readers.front().link).peer, " had not");
  if (!roll.error)
    roll.error.emplace(cause.code(),
                       concat("send of '", entry.key, "': ", cause.what(), "; ", who));
  for (const FlowId flow : std::exchange(entry.readers, {})) {
    state_->send(
        flow.link,
        message::Abort{.transfer = flow.transfer, .code = told.code(), .reason = told.what()});
    forget(flow);
  }
  finish_if_done(entry);
}

void Sender::fail_link(LinkId link, const Error& error, bool orderly) {
  const InboundLink* lost = find_in(links_, link);
  if (lost == nullptr) return;
  state_->emit(action::ReportLoss{
      .role = Role::sender, .peer = lost->peer, .reason = error.what(), .orderly = orderly});
  for (const TransferId transfer : keys_of(lost->readers)) {
    release({.link = link, .transfer = transfer}, error);
  }
  links_.erase(link);
}

void Sender::expire(SendEntry& entry) {
  const std::optional<int> layer = unready_layer(entry.ready, *entry.send->span);
  end(entry, {ErrorCode::timeout,
              concat("the offer expired after its ttl of ", seconds(entry.send->ttl), " s",
                     layer ? concat(", before layer ", *layer, " was ready") : "")});
}

bool Sender::tick() {
  for (const TransferId id : keys_of(sends_)) {
    SendEntry& entry = *sends_.at(id);
    if (entry.expires > state_->now) {
      state_->tick_by(entry.expires);
    } else {
      expire(entry);
    }
  }
  bool watching = false;
  for (const LinkId link : keys_of(links_)) watching |= tick_link(link);
  return watching;
}

bool Sender::tick_link(LinkId id) {
  InboundLink& link = links_.at(id);
  if (const auto error = link.watchdog.check(*state_, !link.readers.empty())) {
    fail_link(id, *error);
    state_->disconnect(id, *error);
    return false;
  }
  message::Beat beat;
  for (const TransferId transfer : keys_of(link.readers)) {
    const SendFlow& reader = link.readers.at(transfer);
    if (!reader.entry->send) continue;  // How long to wait for a send is the receiver's decision.
    if (!reader.waits_for_peer()) {
      beat.transfers.push_back(transfer);
    } else if (state_->stalled_since(reader.last_progress)) {
      abort({.link = id, .transfer = transfer},
            state_->timeout_error("the receiver made no progress"));
    }
  }
  if (link.watchdog.beat_due()) state_->send(id, std::move(beat));
  // A mapped cache's memory stays allocated until the peer lets go of it.
  std::erase_if(link.described, [&](const auto& cache) {
    const bool gone = cache.second.expired();
    if (gone) state_->send(id, message::Forget{cache.first});
    return gone;
  });
  return link.watchdog.waiting() || !link.readers.empty() || !link.described.empty();
}

bool Sender::idle() const {
  return entries_.empty() && std::ranges::all_of(slots_, [](const SendSlot& slot) {
           return slot.stage == SendSlot::Stage::free;
         });
}

}  // namespace kvferry::detail
