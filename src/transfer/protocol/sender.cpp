#include "transfer/protocol/sender.hpp"

#include <algorithm>
#include <iterator>

namespace kvferry::detail {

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
  entry.latest_expiry = ground_->now + std::max(send.ttl, send.max_ttl);
  ground_->tick_by(entry.expires);
  if (send.ready) entry.ready = Readiness::whole();
  entry.whole = !unready_layer(entry.ready, *send.span);
  sends_[send.id] = &entry;
  entry.send = std::move(send);
  for (const FlowId flow : entry.readers) offer(flow);
  settle(entry);
}

void Sender::make_ready(event::Ready ready) {
  Entry** found = find_in(sends_, ready.id);
  if (found == nullptr) return;
  Entry& entry = **found;
  entry.ready.merge(ready.more);
  const bool was_whole = std::exchange(entry.whole, !unready_layer(entry.ready, *entry.send->span));
  for (const FlowId flow : entry.readers) {
    ground_->say(flow.link,
                 message::Ready{.transfer = flow.transfer, .more = ready.more, .meta = ready.meta});
    if (!was_whole) find(flow)->heard = ground_->now;
    entry.tally.begin_moving(ground_->now);
  }
  if (!ready.meta.empty()) entry.send->meta = std::move(ready.meta);
  if (was_whole || !entry.whole) return;
  for (const FlowId flow : std::vector(entry.readers)) answer_done(flow);
}

void Sender::cancel(TransferId id, const Error& cause) {
  if (Entry** entry = find_in(sends_, id)) end(**entry, cause);
}

void Sender::recall(const std::string& key) {
  Entry* entry = find_in(entries_, key);
  if (entry == nullptr || !entry->send || entry->renewed || entry->roll.receivers > 0) return;
  end(*entry, {ErrorCode::cancelled, "it was recalled"});
}

void Sender::close(const Error& cause) {
  for (const TransferId id : keys_of(sends_)) cancel(id, cause);
  for (const LinkId link : keys_of(links_)) {
    drop(link, cause, true);
    ground_->hang_up(link, {ErrorCode::peer_lost, cause.what()});
  }
}

void Sender::accept(LinkId link, std::string peer) {
  links_[link].peer = std::move(peer);
  links_[link].watch = LinkWatch(ground_->now);
  if (links_.size() <= ground_->options.most_peers) return;
  const Error error(ErrorCode::invalid_argument,
                    concat("the source serves ", ground_->options.most_peers,
                           " peers already, which is the limit"));
  drop(link, error);
  ground_->hang_up(link, error);
}

void Sender::hear(LinkId link, Message message) {
  Link* from = find_in(links_, link);
  if (from == nullptr) return;
  from->watch.hear(message, ground_->now);
  require(from->watch.greeted() != std::holds_alternative<message::Hello>(message),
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

void Sender::on(LinkId id, Link& link, const message::Hello& hello) {
  require_match(hello.secret == ground_->options.secret, "the two agents' secrets differ");
  require_match(hello.nixl == ground_->options.nixl, "the ", hello.nixl ? "receiver" : "sender",
                "'s transport is \"nixl\", and the other side's is not");
  link.watch.greet(*ground_, hello.timeout_ms);
  ground_->say(id, message::Welcome{ground_->timeout_ms()});
}

void Sender::on(LinkId id, Link& link, const message::Ask& ask) {
  require(ask.transfer > link.last_asked, "transfer ids must rise");
  require(link.readers.size() < ground_->options.most_open, "it has more than ",
          ground_->options.most_open, " receives open");
  link.last_asked = ask.transfer;
  Entry* entry = nullptr;
  try {
    entry = &admit(id, ask.key, ask.receivers);
  } catch (const Error& error) {
    ground_->say(
        id, message::Abort{.transfer = ask.transfer, .code = error.code(), .reason = error.what()});
    return;
  }
  link.watch.transfer_started(ground_->now);
  link.readers[ask.transfer].entry = entry;
  entry->readers.push_back({.link = id, .transfer = ask.transfer});
  if (entry->send) offer(entry->readers.back());
}

void Sender::on(LinkId id, Link& /*link*/, const message::Decline& decline) {
  Entry* entry = nullptr;
  try {
    entry = &admit(id, decline.key, decline.receivers);
  } catch (const Error&) {
    return;  // There is nothing left to free, and nobody waits for an answer.
  }
  ++entry->roll.finished;
  settle(*entry);
}

void Sender::on(LinkId /*id*/, Link& /*link*/, const message::Renew& renew) {
  Entry* entry = find_in(entries_, renew.key);
  if (entry == nullptr || !entry->send) return;
  entry->renewed = true;
  entry->expires = std::min(ground_->now + entry->send->ttl, entry->latest_expiry);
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
    if (Roll* early = unsent_.find(key)) found->second.roll = std::exchange(*early, {});
  }
  return found->second;
}

/// The entry that one more receiver may join, or an error for that receiver.
Sender::Entry& Sender::admit(LinkId link, const std::string& key, int receivers) {
  require_within(std::ssize(key), 1, kMaxKeyBytes, "the length of the key");
  require_within(receivers, 1, kMaxReceivers, "receivers");
  const Entry* known = find_in(entries_, key);
  if (const Error* late = ended_.find(key);
      late != nullptr && (known == nullptr || known->ending)) {
    throw Error(*late);
  }
  require_match(known == nullptr || !known->ending, "its send has ended");
  const Roll* roll = known == nullptr ? unsent_.find(key) : &known->roll;
  if (roll != nullptr && roll->receivers != 0) {
    require_match(std::ranges::count(roll->links, link) == 0,
                  "keys are single-use, and this agent has received or declined this one already");
    require_match(receivers == roll->receivers, "receivers is ", receivers,
                  ", but an earlier receiver of this key said ", roll->receivers);
    require_match(roll->finished + (known == nullptr ? 0 : std::ssize(known->readers)) < receivers,
                  "receivers is ", receivers, ", and that many have come already");
  }
  Entry& entry = entry_of(key);
  entry.roll.receivers = receivers;
  entry.roll.links.push_back(link);
  return entry;
}

void Sender::offer(FlowId flow) {
  Link& link = links_.at(flow.link);
  Reader& reader = link.readers.at(flow.transfer);
  Entry& entry = *reader.entry;
  const event::Send& send = *entry.send;
  const CachePtr& cache = send.span->cache;
  if (link.described.emplace(cache->id, cache).second) {
    ground_->say(
        flow.link,
        message::Describe{.cache = cache->id, .description = *cache, .exported = *send.exported});
  }
  ground_->say(
      flow.link,
      message::Offer{.transfer = flow.transfer,
                     .cache = cache->id,
                     .span = *send.span,
                     .host_chunk_bytes = ground_->credits.sizes(Memory::Kind::host).chunk_bytes,
                     .device_chunk_bytes = ground_->credits.sizes(Memory::Kind::device).chunk_bytes,
                     .ready = entry.ready,
                     .meta = send.meta,
                     .checksum = ground_->options.checksum});
  reader.heard = ground_->now;
  if (!entry.ready.empty()) entry.tally.begin_moving(ground_->now);
}

// A reader that is still here has never been told to abort, so the blocks were held throughout.
void Sender::confirm(FlowId flow, std::uint64_t direct_bytes) {
  const Reader& reader = *find(flow);
  ground_->say(flow.link, message::Confirm{flow.transfer});
  reader.entry->tally.add_bytes("staged", reader.bytes);
  reader.entry->tally.add_bytes("direct", direct_bytes);
  release(flow, {});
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
  if (error && !entry.roll.error) {
    entry.roll.error.emplace(
        error->code(), concat("send of '", entry.key, "' to ", link.peer, ": ", error->what()));
  }
  forget(flow);
  std::erase(entry.readers, flow);
  ++entry.roll.finished;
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
  Roll& roll = entry.roll;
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
  ground_->act(action::Finish{.id = entry.send->id,
                              .stats = entry.tally.close(ground_->now),
                              .error = std::move(roll.error)});
  sends_.erase(entry.send->id);
  entries_.erase(entries_.find(entry.key));
}

void Sender::end(Entry& entry, const Error& cause) {
  if (entry.ending) return;
  entry.ending = true;
  const Error told(cause.code(), concat("the sender gave up: ", cause.what()));
  ended_.insert(entry.key, told);
  Roll& roll = entry.roll;
  std::string who = roll.receivers == 0
                        ? "no receiver had come"
                        : concat(roll.finished, " of ", roll.receivers, " receivers had finished");
  if (!entry.readers.empty())
    who += concat(", and ", links_.at(entry.readers.front().link).peer, " had not");
  if (!roll.error)
    roll.error.emplace(cause.code(),
                       concat("send of '", entry.key, "': ", cause.what(), "; ", who));
  for (const FlowId flow : std::exchange(entry.readers, {})) {
    ground_->say(
        flow.link,
        message::Abort{.transfer = flow.transfer, .code = told.code(), .reason = told.what()});
    forget(flow);
  }
  settle(entry);
}

void Sender::drop(LinkId link, const Error& error, bool orderly) {
  const Link* lost = find_in(links_, link);
  if (lost == nullptr) return;
  ground_->act(action::ReportLoss{
      .role = Role::sender, .peer = lost->peer, .reason = error.what(), .orderly = orderly});
  for (const TransferId transfer : keys_of(lost->readers)) {
    release({.link = link, .transfer = transfer}, error);
  }
  links_.erase(link);
}

void Sender::expire(Entry& entry) {
  const std::optional<int> layer = unready_layer(entry.ready, *entry.send->span);
  end(entry, {ErrorCode::timeout,
              concat("the offer expired after its ttl of ", seconds(entry.send->ttl), " s",
                     layer ? concat(", before layer ", *layer, " was ready") : "")});
}

bool Sender::tick() {
  for (const TransferId id : keys_of(sends_)) {
    Entry& entry = *sends_.at(id);
    if (entry.expires > ground_->now) {
      ground_->tick_by(entry.expires);
    } else {
      expire(entry);
    }
  }
  bool watching = false;
  for (const LinkId link : keys_of(links_)) watching |= tick_link(link);
  return watching;
}

bool Sender::tick_link(LinkId id) {
  Link& link = links_.at(id);
  if (const auto error = link.watch.check(*ground_, !link.readers.empty())) {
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
  if (link.watch.beat_due()) ground_->say(id, std::move(beat));
  // A mapped cache's memory stays allocated until the peer lets go of it.
  std::erase_if(link.described, [&](const auto& cache) {
    const bool gone = cache.second.expired();
    if (gone) ground_->say(id, message::Forget{cache.first});
    return gone;
  });
  return link.watch.waiting() || !link.readers.empty() || !link.described.empty();
}

bool Sender::idle() const {
  return entries_.empty() && std::ranges::all_of(slots_, [](const Slot& slot) {
           return slot.stage == Slot::Stage::free;
         });
}

}  // namespace kvferry::detail
