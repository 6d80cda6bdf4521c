#include "transfer/protocol/sender/sender.hpp"

#include <utility>
#include <variant>

namespace kvferry::detail {

void Sender::start(event::Send send) {
  SendEntry* entry = table_.add(std::move(send));
  if (entry == nullptr) return;
  for (const FlowId id : entry->flows) offer(id);
  table_.finish_if_done(*entry);  // All receivers may have finished before the send.
}

void Sender::make_ready(event::Ready ready) {
  SendEntry* entry = table_.find_send(ready.id);
  if (entry == nullptr) return;
  entry->ready.merge(ready.more);
  const bool was_all_ready =
      std::exchange(entry->all_ready, !unready_layer(entry->ready, *entry->send->span));
  for (const FlowId id : entry->flows) {
    state_->send(id.link,
                 message::Ready{.transfer = id.transfer, .more = ready.more, .meta = ready.meta});
    if (!was_all_ready) find_flow(links_, id)->last_progress = state_->now;
    entry->stats.begin_moving(state_->now);
  }
  if (!ready.meta.empty()) entry->send->meta = std::move(ready.meta);
  if (!was_all_ready && entry->all_ready) confirmer_.on_all_ready(*entry);
}

void Sender::cancel(TransferId id, const Error& cause) {
  if (SendEntry* entry = table_.find_send(id)) finisher_.abort_send(*entry, cause);
}

void Sender::recall(const std::string& key) {
  SendEntry* entry = table_.find_key(key);
  if (entry == nullptr || !entry->send || entry->renewed || entry->receivers.expected > 0) return;
  finisher_.abort_send(*entry, {ErrorCode::cancelled, "it was recalled"});
}

void Sender::close(const Error& cause) {
  for (const TransferId id : table_.send_ids()) cancel(id, cause);
  for (const LinkId id : keys_of(links_)) {
    fail_link(id, cause, true);
    state_->disconnect(id, {ErrorCode::peer_lost, cause.what()});
  }
}

void Sender::accept(LinkId id, std::string peer) {
  links_[id].peer = std::move(peer);
  links_[id].watchdog = LinkWatchdog(state_->now);
  if (links_.size() <= state_->options.max_peers) return;
  const Error error(ErrorCode::invalid_argument,
                    concat("the source serves ", state_->options.max_peers,
                           " peers already, which is the limit"));
  fail_link(id, error);
  state_->disconnect(id, error);
}

void Sender::on_message(LinkId id, const Message& message) {
  InboundLink* link = find_in(links_, id);
  if (link == nullptr) return;
  link->watchdog.on_message(message, state_->now);
  require(link->watchdog.greeted() != std::holds_alternative<message::Hello>(message),
          "a link starts with one greeting");
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { this->on(id, body); }) {
          on(id, body);
        } else {
          fail(ErrorCode::invalid_argument, "only a sender may say that");
        }
      },
      message);
}

void Sender::on(LinkId id, const message::Hello& hello) {
  links_.at(id).watchdog.on_greeting(*state_, hello.timeout_ms);
  state_->send(id, message::Welcome{state_->timeout_ms()});
}

void Sender::on(LinkId id, const message::Ask& ask) {
  InboundLink& link = links_.at(id);
  require(ask.transfer > link.last_asked, "transfer ids must rise");
  require(link.flows.size() < state_->options.max_open_transfers, "it has more than ",
          state_->options.max_open_transfers, " receives open");
  link.last_asked = ask.transfer;
  SendEntry* entry = nullptr;
  try {
    entry = &table_.admit(id, ask.key, ask.receivers);
  } catch (const Error& error) {
    state_->send(
        id, message::Abort{.transfer = ask.transfer, .code = error.code(), .reason = error.what()});
    return;
  }
  link.watchdog.transfer_started(state_->now);
  link.flows[ask.transfer].entry = entry;
  entry->flows.push_back({.link = id, .transfer = ask.transfer});
  if (entry->send) offer(entry->flows.back());
}

void Sender::on(LinkId id, const message::Pass& pass) {
  finisher_.end_flow({.link = id, .transfer = pass.transfer}, {});
}

void Sender::on(LinkId id, const message::Abort& abort) {
  finisher_.end_flow({.link = id, .transfer = abort.transfer},
                     Error(abort.code, "the receiver gave up: " + abort.reason));
}

void Sender::on(LinkId id, const message::Beat& beat) {
  InboundLink& link = links_.at(id);
  for (const TransferId transfer : beat.transfers) {
    if (SendFlow* flow = find_in(link.flows, transfer)) flow->last_progress = state_->now;
  }
}

void Sender::offer(FlowId id) {
  InboundLink& link = links_.at(id.link);
  SendFlow& flow = link.flows.at(id.transfer);
  SendEntry& entry = *flow.entry;
  const event::Send& send = *entry.send;
  const CachePtr& cache = send.span->cache;
  if (link.described.emplace(cache->id, cache).second) {
    state_->send(
        id.link,
        message::Describe{.cache = cache->id, .description = *cache, .exported = *send.exported});
  }
  state_->send(
      id.link,
      message::Offer{.transfer = id.transfer,
                     .cache = cache->id,
                     .span = *send.span,
                     .host_chunk_bytes = state_->credits.sizes(Memory::Kind::host).chunk_bytes,
                     .device_chunk_bytes = state_->credits.sizes(Memory::Kind::device).chunk_bytes,
                     .ready = entry.ready,
                     .meta = send.meta,
                     .checksum = state_->options.checksum});
  flow.last_progress = state_->now;
  if (!entry.ready.empty()) entry.stats.begin_moving(state_->now);
}

void Sender::fail_link(LinkId id, const Error& error, bool orderly) {
  const InboundLink* link = find_in(links_, id);
  if (link == nullptr) return;
  state_->emit(action::ReportLoss{
      .role = Role::sender, .peer = link->peer, .reason = error.what(), .orderly = orderly});
  for (const TransferId transfer : keys_of(link->flows))
    finisher_.end_flow({.link = id, .transfer = transfer}, error);
  links_.erase(id);
}

// A failed kernel fails the whole send. A chunk that the transport loses fails only its flow.
void Sender::operation_ended(const event::OperationEnded& ended) {
  if (!is_chunk_operation(ended.operation)) {
    confirmer_.checksum_ended(ended);
  } else if (SendEntry* entry = chunks_.gathering_from(ended.operation)) {
    if (ended.error) finisher_.abort_send(*entry, *ended.error);
    chunks_.gather_ended(ended);
    table_.finish_if_done(*entry);
  } else {
    const FlowId id = chunks_.send_ended(ended.operation);
    if (ended.error) finisher_.abort_flow(id, *ended.error);
  }
}

void Sender::start_queued_work() {
  confirmer_.start_checksums();
  chunks_.start_gathers();
}

bool Sender::tick() {
  for (const TransferId id : table_.send_ids()) {
    SendEntry& entry = *table_.find_send(id);
    if (entry.expires > state_->now) {
      state_->tick_by(entry.expires);
    } else {
      expire(entry);
    }
  }
  bool needs_ticks = false;
  for (const LinkId id : keys_of(links_)) needs_ticks |= tick_link(id);
  return needs_ticks;
}

/// An offer's lease ends here: its ttl has run out, and no receiver has renewed it in time.
void Sender::expire(SendEntry& entry) {
  const std::optional<int> layer = unready_layer(entry.ready, *entry.send->span);
  finisher_.abort_send(
      entry, {ErrorCode::timeout,
              concat("the offer expired after its ttl of ", seconds(entry.send->ttl), " s",
                     layer ? concat(", before layer ", *layer, " was ready") : "")});
}

/// Times out the link or its flows, and sends its heartbeat. Returns whether it needs more ticks.
bool Sender::tick_link(LinkId id) {
  InboundLink& link = links_.at(id);
  if (const auto error = link.watchdog.check(*state_, link.busy())) {
    fail_link(id, *error);
    state_->disconnect(id, *error);
    return false;
  }
  message::Beat beat;
  for (const TransferId transfer : keys_of(link.flows)) {
    const SendFlow& flow = link.flows.at(transfer);
    if (!flow.entry->send) continue;  // The receiver decides how long to wait for a send.
    if (!flow.waits_for_peer()) {
      beat.transfers.push_back(transfer);
    } else if (state_->stalled_since(flow.last_progress)) {
      finisher_.abort_flow({.link = id, .transfer = transfer},
                           state_->timeout_error("the receiver made no progress"));
    }
  }
  if (link.watchdog.beat_due()) state_->send(id, std::move(beat));
  // A destroyed cache's memory stays allocated until every peer has unmapped it.
  std::erase_if(link.described, [&](const auto& cache) {
    const bool gone = cache.second.expired();
    if (gone) state_->send(id, message::Forget{cache.first});
    return gone;
  });
  return link.watchdog.waiting() || link.busy() || !link.described.empty();
}

}  // namespace kvferry::detail
