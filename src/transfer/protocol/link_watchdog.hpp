#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>

#include "transfer/protocol/protocol_state.hpp"

namespace kvferry::detail {

/// The timeouts and heartbeats of one link. The link times out if the greeting does not arrive, if
/// chunks stop completing, or if the peer is silent while a transfer is open.
class LinkWatchdog {
 public:
  explicit LinkWatchdog(Time now = {}) : waiting_since_(now), last_heard_(now) {}

  /// Whether the peer's Hello or Welcome has arrived.
  [[nodiscard]] bool greeted() const { return greeted_; }
  void on_greeting(ProtocolState& state, std::int64_t peer_timeout_ms) {
    greeted_ = true;
    peer_timeout_ms_ = peer_timeout_ms;
    state.fit_beats_to_timeout(peer_timeout_ms);
  }

  /// An idle link may be silent, so the silence is counted from the first open transfer.
  void transfer_started(Time now) {
    if (!std::exchange(has_transfers_, true)) last_heard_ = now;
  }
  void on_message(const Message& message, Time now) {
    last_heard_ = now;
    owes_beat_ |= !std::holds_alternative<message::Beat>(message);
  }
  void chunk_started(Time now) {
    if (chunks_in_transport_++ == 0) waiting_since_ = now;
  }
  void chunk_ended(Time now) {
    --chunks_in_transport_;
    waiting_since_ = last_heard_ = now;
  }

  /// Whether the link waits for the greeting or for a chunk.
  [[nodiscard]] bool waiting() const { return !greeted_ || chunks_in_transport_ > 0; }

  /// Call once a tick. Returns an error if the link has timed out.
  std::optional<Error> check(ProtocolState& state, bool has_transfers) {
    if (greeted_) state.fit_beats_to_timeout(peer_timeout_ms_);
    has_transfers_ = has_transfers;
    if (waiting() && state.stalled_since(waiting_since_))
      return state.timeout_error(greeted_ ? "no chunk got through" : "the peer did not answer");
    if (has_transfers && state.stalled_since(last_heard_))
      return state.timeout_error("the peer gave no sign of life");
    return std::nullopt;
  }

  /// Call after `check`. Any message since the last tick also earns a heartbeat, because a peer
  /// whose transfers all start and end between two ticks would otherwise never get one.
  bool beat_due() { return (std::exchange(owes_beat_, false) || has_transfers_) && greeted_; }

 private:
  bool greeted_ = false;
  std::int64_t peer_timeout_ms_ = 0;
  bool has_transfers_ = false;
  bool owes_beat_ = false;
  std::uint32_t chunks_in_transport_ = 0;
  /// The latest of: the link opened, a chunk started while none was under way, a chunk ended.
  Time waiting_since_;
  Time last_heard_;
};

}  // namespace kvferry::detail
