#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transfer/protocol/fair_queue.hpp"
#include "transfer/protocol/map_helpers.hpp"
#include "transfer/protocol/protocol_state.hpp"
#include "transfer/protocol/recent_keys.hpp"
#include "transfer/protocol/stats_builder.hpp"

namespace kvferry::detail {

/// The receivers that have come for one key so far.
struct ReceiverCount {
  int expected = 0;  ///< The `receivers` argument, or 0 until the first receiver has come.
  int finished = 0;
  std::vector<LinkId> links;   ///< Of all that have come, so that none counts twice.
  std::optional<Error> error;  ///< The first failure, with which the send will end.
};

/// A key that has been sent, or that receivers are waiting for.
struct SendEntry {
  std::string key;
  std::optional<event::Send> send;  ///< Empty until the key is sent.
  Readiness ready;
  bool all_ready = false;
  Time expires;        ///< When the offer's lease ends, in `Sender::expire`.
  Time latest_expiry;  ///< No renewal moves `expires` past this time.
  bool renewed = false;
  ReceiverCount receivers;
  std::vector<FlowId> flows;          ///< The receivers that have asked and not yet finished.
  std::uint32_t running_kernels = 0;  ///< The send cannot finish while a kernel reads its blocks.
  bool ending = false;                ///< The send finishes as soon as no kernel is running.
  StatsBuilder stats;

  /// Throws unless the cells that a peer names lie in the span and are ready. Returns their bytes.
  [[nodiscard]] std::uint64_t require_on_offer(const std::vector<Box>& boxes) const;
};

/// The sender's keys. Counts each key's receivers, enforces that a key is used once, and emits a
/// send's Finish.
class SendTable {
 public:
  explicit SendTable(ProtocolState& state) : state_(&state) {}

  /// If the key is in use, finishes the send with an error and returns null.
  SendEntry* add(event::Send send);
  /// Counts one more receiver of `key`, or throws the error that this receiver should get.
  SendEntry& admit(LinkId link, const std::string& key, int receivers);
  void decline(LinkId link, const message::Decline& decline);
  void renew(const std::string& key);

  /// Admits no more receivers. A receiver that comes later gets `for_late_receivers`.
  void begin_ending(SendEntry& entry, const Error& for_late_receivers);
  /// Finishes the send if no receiver and no kernel needs it any more. May destroy `entry`.
  void finish_if_done(SendEntry& entry);

  SendEntry* find_send(TransferId id);
  SendEntry* find_key(const std::string& key) { return find_in(entries_, key); }
  [[nodiscard]] std::vector<TransferId> send_ids() const { return keys_of(sends_); }
  [[nodiscard]] bool empty() const { return entries_.empty(); }

 private:
  SendEntry& find_or_create(const std::string& key);

  ProtocolState* state_;
  std::unordered_map<std::string, SendEntry> entries_;
  std::map<TransferId, SendEntry*> sends_;
  RecentKeys<ReceiverCount> unsent_;  ///< Receivers may come, and even finish, before the send.
  RecentKeys<Error> ended_;           ///< The error for a receiver that comes too late.
};

}  // namespace kvferry::detail
