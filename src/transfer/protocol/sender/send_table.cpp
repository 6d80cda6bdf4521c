#include "transfer/protocol/sender/send_table.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace kvferry::detail {

std::uint64_t SendEntry::require_on_offer(const std::vector<Box>& boxes) const {
  const std::uint64_t bytes = require_within_span(boxes, *send->span);
  require(covers(ready, boxes, *send->span), "it asks for cells that are not ready");
  return bytes;
}

SendEntry* SendTable::add(event::Send send) {
  const SendEntry* known = find_key(send.key);
  if (known != nullptr && known->send) {
    state_->emit(action::Finish{
        .id = send.id,
        .stats = {},
        .error = Error(ErrorCode::invalid_argument, concat("key '", send.key, "' is in use"))});
    return nullptr;
  }
  SendEntry& entry = find_or_create(send.key);
  entry.stats = StatsBuilder(state_->now);
  entry.stats.set_reason(reason_if_empty(*send.span));
  entry.expires = state_->now + send.ttl;
  entry.latest_expiry = state_->now + std::max(send.ttl, send.max_ttl);
  state_->tick_by(entry.expires);
  if (send.ready) entry.ready = Readiness::whole();
  entry.all_ready = !unready_layer(entry.ready, *send.span);
  sends_[send.id] = &entry;
  entry.send = std::move(send);
  return &entry;
}

SendEntry& SendTable::admit(LinkId link, const std::string& key, int receivers) {
  require_within(std::ssize(key), 1, kMaxKeyBytes, "the length of the key");
  require_within(receivers, 1, kMaxReceivers, "receivers");
  const SendEntry* known = find_key(key);
  if (const Error* late = ended_.find(key);
      late != nullptr && (known == nullptr || known->ending)) {
    throw Error(*late);
  }
  require_match(known == nullptr || !known->ending, "its send has ended");
  const ReceiverCount* count = known == nullptr ? unsent_.find(key) : &known->receivers;
  if (count != nullptr && count->expected != 0) {
    require_match(std::ranges::count(count->links, link) == 0,
                  "keys are single-use, and this agent has received or declined this one already");
    require_match(receivers == count->expected, "receivers is ", receivers,
                  ", but an earlier receiver of this key said ", count->expected);
    require_match(count->finished + (known == nullptr ? 0 : std::ssize(known->flows)) < receivers,
                  "receivers is ", receivers, ", and that many have come already");
  }
  SendEntry& entry = find_or_create(key);
  entry.receivers.expected = receivers;
  entry.receivers.links.push_back(link);
  return entry;
}

void SendTable::decline(LinkId link, const message::Decline& decline) {
  SendEntry* entry = nullptr;
  try {
    entry = &admit(link, decline.key, decline.receivers);
  } catch (const Error&) {
    return;  // A Decline has no reply that could carry the error, and holds nothing to free.
  }
  ++entry->receivers.finished;
  finish_if_done(*entry);
}

void SendTable::renew(const std::string& key) {
  SendEntry* entry = find_key(key);
  if (entry == nullptr || !entry->send) return;
  entry->renewed = true;
  entry->expires = std::min(state_->now + entry->send->ttl, entry->latest_expiry);
}

void SendTable::begin_ending(SendEntry& entry, const Error& for_late_receivers) {
  entry.ending = true;
  ended_.insert(entry.key, for_late_receivers);
}

void SendTable::finish_if_done(SendEntry& entry) {
  ReceiverCount& count = entry.receivers;
  if (!entry.send) {
    if (!entry.flows.empty()) return;
    // The key may never be sent, so keep only its count, in bounded memory.
    unsent_.insert(entry.key, {});
    *unsent_.find(entry.key) = std::move(count);
    entries_.erase(entries_.find(entry.key));
    return;
  }
  if (!entry.ending && count.expected > 0 && count.finished == count.expected) {
    begin_ending(entry, {ErrorCode::mismatch,
                         concat("keys are single-use, and this one's send has ended: its ",
                                count.expected, " receiver(s) came already")});
  }
  if (!entry.ending || entry.running_kernels > 0) return;
  state_->emit(action::Finish{.id = entry.send->id,
                              .stats = entry.stats.build(state_->now),
                              .error = std::move(count.error)});
  sends_.erase(entry.send->id);
  entries_.erase(entries_.find(entry.key));
}

SendEntry* SendTable::find_send(TransferId id) {
  SendEntry** found = find_in(sends_, id);
  return found == nullptr ? nullptr : *found;
}

SendEntry& SendTable::find_or_create(const std::string& key) {
  const auto [found, fresh] = entries_.try_emplace(key);
  if (fresh) {
    found->second.key = key;
    if (ReceiverCount* early = unsent_.find(key))
      found->second.receivers = std::exchange(*early, {});
  }
  return found->second;
}

}  // namespace kvferry::detail
