#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/agent.hpp"
#include "transfer/protocol/events.hpp"

namespace kvferry::detail {

/// The AgentOptions that the protocol acts on, and limits that tests lower.
struct ProtocolOptions {
  Path path = Path::automatic;
  std::uint64_t arena_bytes = 0;
  Duration timeout = std::chrono::seconds(30);
  bool checksum = false;
  std::size_t max_peers = kMaxPeers;
  std::size_t max_open_transfers = kMaxOpenTransfers;
  std::optional<bool> pack{};

  /// Whether this side wants to pack the chunks of a cache on `device`.
  [[nodiscard]] bool packs(Device device, LaneKind lane) const {
    return !lends_chunks(lane) && pack.value_or(device.is_gpu());
  }
};

/// What all parts of the protocol share: the options, the arenas' credits, the time, and the
/// actions emitted for the current event.
struct ProtocolState {
  explicit ProtocolState(const ProtocolOptions& chosen)
      : options(chosen), credits(options.arena_bytes) {
    reset_beat_interval();
  }

  void emit(ProtocolAction action) { actions.push_back(std::move(action)); }
  void send(LinkId link, Message message) {
    emit(action::SendMessage{.link = link, .message = std::move(message)});
  }
  /// Asks for a Tick at `time` or earlier.
  void tick_by(Time time) { next_tick = std::min(next_tick, time); }

  /// Closes the link. Sends a Goodbye with `error` first, unless the peer has timed out.
  void disconnect(LinkId link, const Error& error) {
    const bool listening = error.code() != ErrorCode::timeout;
    if (listening) send(link, message::Goodbye{.code = error.code(), .reason = error.what()});
    emit(action::Disconnect{.link = link, .linger = listening});
  }

  /// Whether the timeout has passed since `time`.
  [[nodiscard]] bool stalled_since(Time time) const { return now - time >= options.timeout; }
  [[nodiscard]] Error timeout_error(const char* what) const {
    return {ErrorCode::timeout, concat(what, " within ", seconds(options.timeout), " s")};
  }
  [[nodiscard]] std::int64_t timeout_ms() const {
    return std::chrono::ceil<std::chrono::milliseconds>(options.timeout).count();
  }

  /// Each tick recomputes the heartbeat interval from scratch, so that a peer with a short timeout
  /// stops affecting the interval once that peer has gone.
  void reset_beat_interval() {
    beat_interval = kMaxDuration;
    fit_beats_to_timeout(timeout_ms());
  }
  /// Heartbeats must come several times within the shortest timeout on either side of any link.
  void fit_beats_to_timeout(std::int64_t milliseconds) {
    const auto quarter =
        std::chrono::milliseconds(std::clamp<std::int64_t>(milliseconds / 4, 2, 1000));
    beat_interval = std::min<Duration>(beat_interval, quarter);
  }

  ProtocolOptions options;
  Credits credits;
  std::vector<ProtocolAction> actions;
  Time now;  ///< The time of the current event.
  Time next_tick = kNever;
  Duration beat_interval = kMaxDuration;
};

}  // namespace kvferry::detail
