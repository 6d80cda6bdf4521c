// What the protocol's two halves, Sender and Receiver, have in common.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/agent.hpp"
#include "transfer/protocol/events.hpp"
#include "transfer/protocol/fair_queue.hpp"

namespace kvferry::detail {

struct ProtocolOptions {
  std::string secret;
  Path path = Path::automatic;
  std::uint64_t arena_bytes = 0;
  Duration timeout = std::chrono::seconds(30);
  bool nixl = false;
  bool checksum = false;
  std::size_t max_peers = kMaxPeers;
  std::size_t max_open_transfers = kMaxOpenTransfers;
};

/// The chunks that each role may have in flight.
constexpr std::uint32_t kChunkSlots = 32;
/// The direct copies and checksums that each role may run at once. Each can fill the GPU alone.
constexpr std::uint32_t kKernelSlots = 4;
/// Those for chunks come first.
constexpr std::uint32_t kSlotsPerRole = kChunkSlots + kKernelSlots;

/// The state that both halves work on.
struct ProtocolState {
  explicit ProtocolState(ProtocolOptions chosen)
      : options(std::move(chosen)), credits(options.arena_bytes) {
    reset_beat_interval();
  }

  void send(LinkId link, Message message) {
    emit(action::SendMessage{.link = link, .message = std::move(message)});
  }
  void emit(ProtocolAction action) { actions.push_back(std::move(action)); }
  void tick_by(Time time) { next_tick = std::min(next_tick, time); }

  /// Tells the peer why, unless it is the cause, and closes the link.
  void disconnect(LinkId link, const Error& error) {
    const bool listening = error.code() != ErrorCode::timeout;
    if (listening) send(link, message::Goodbye{.code = error.code(), .reason = error.what()});
    emit(action::Disconnect{.link = link, .linger = listening});
  }

  [[nodiscard]] bool stalled_since(Time time) const { return now - time >= options.timeout; }
  [[nodiscard]] Error timeout_error(const char* what) const {
    return {ErrorCode::timeout, concat(what, " within ", seconds(options.timeout), " s")};
  }

  [[nodiscard]] std::int64_t timeout_ms() const {
    return std::chrono::ceil<std::chrono::milliseconds>(options.timeout).count();
  }
  /// Beats must come several times within the shortest timeout on either side of any link. Each
  /// tick starts afresh, so that a hasty peer that has gone costs nothing.
  void reset_beat_interval() {
    beat_interval = kLongest;
    fit_beats_to_timeout(timeout_ms());
  }
  void fit_beats_to_timeout(std::int64_t milliseconds) {
    const auto quarter =
        std::chrono::milliseconds(std::clamp<std::int64_t>(milliseconds / 4, 2, 1000));
    beat_interval = std::min<Duration>(beat_interval, quarter);
  }

  ProtocolOptions options;
  Credits credits;
  std::vector<ProtocolAction> actions;
  Time now;
  Time next_tick = kNever;
  Duration beat_interval = kLongest;
};

/// Watches over one link: that it is greeted, that its chunks keep arriving, and that the peer is
/// heard from while a transfer is open on it.
class LinkWatchdog {
 public:
  explicit LinkWatchdog(Time now = {}) : since_(now), heard_(now) {}

  [[nodiscard]] bool greeted() const { return greeted_; }
  void greet(ProtocolState& state, std::int64_t timeout_ms) {
    greeted_ = true;
    state.fit_beats_to_timeout(peer_timeout_ms_ = timeout_ms);
  }

  void transfer_started(Time now) {
    if (!std::exchange(expecting_, true)) heard_ = now;
  }
  void on_message(const Message& message, Time now) {
    heard_ = now;
    owes_beat_ |= !std::holds_alternative<message::Beat>(message);
  }
  void chunk_started(Time now) {
    if (chunks_++ == 0) since_ = now;
  }
  void chunk_ended(Time now) {
    --chunks_;
    since_ = heard_ = now;
  }

  [[nodiscard]] bool waiting() const { return !greeted_ || chunks_ > 0; }

  /// Once a tick. `busy`: a transfer is open on the link.
  std::optional<Error> check(ProtocolState& state, bool busy) {
    if (greeted_) state.fit_beats_to_timeout(peer_timeout_ms_);
    expecting_ = busy;
    if (waiting() && state.stalled_since(since_))
      return state.timeout_error(greeted_ ? "no chunk got through" : "the peer did not answer");
    if (busy && state.stalled_since(heard_))
      return state.timeout_error("the peer gave no sign of life");
    return std::nullopt;
  }

  /// After `check`. A peer whose transfers all end between two ticks needs beats too.
  bool beat_due() { return (std::exchange(owes_beat_, false) || expecting_) && greeted_; }

 private:
  bool greeted_ = false;
  std::int64_t peer_timeout_ms_ = 0;
  bool expecting_ = false;
  bool owes_beat_ = false;
  std::uint32_t chunks_ = 0;  ///< In the transport's hands.
  Time since_;                ///< It opened, got its first chunk, or finished its last.
  Time heard_;
};

/// Chunks that one Pull asked for.
struct Wave {
  std::shared_ptr<const Plan> plan;
  Memory memory;
  std::uint64_t chunk_bytes = 0;
  std::uint64_t first = 0;  ///< The number, within the flow, of its first chunk.

  [[nodiscard]] std::uint64_t end() const {
    return plan ? first + plan->chunk_count(chunk_bytes) : 0;
  }
  [[nodiscard]] Chunk chunk(std::uint64_t index) const {
    return plan->chunk(index - first, chunk_bytes);
  }
  [[nodiscard]] std::uint64_t bytes() const { return plan->packed_bytes(); }
};

/// Gathers a transfer's Stats.
class StatsBuilder {
 public:
  explicit StatsBuilder(Time start = {}) : start_(start) {}

  void begin_moving(Time now) { moving_ = std::min(moving_, now); }
  void add_bytes(const char* path, std::uint64_t bytes) {
    if (bytes == 0) return;
    stats.path = stats.bytes == 0 || stats.path == path ? path : "mixed";
    stats.bytes += bytes;
  }
  void hold(std::uint64_t bytes) {
    stats.staging_bytes = std::max(stats.staging_bytes, held_ += bytes);
  }
  void release(std::uint64_t bytes) { held_ -= bytes; }

  Stats close(Time now) {
    begin_moving(now);
    stats.wait_seconds = seconds(moving_ - start_);
    stats.move_seconds = seconds(now - moving_);
    stats.total_seconds = seconds(now - start_);
    return std::move(stats);
  }

  Stats stats;

 private:
  Time start_;
  Time moving_ = kNever;
  std::uint64_t held_ = 0;
};

/// Where a chunk is staged on its way from or to a cache on `device`.
inline Memory staging_memory(Device device, bool through_device) {
  if (!device.is_gpu()) return {};
  return {.kind = through_device ? Memory::Kind::device : Memory::Kind::pinned,
          .gpu = device.index};
}

/// The value at `key`, or null.
template <typename Map>
auto* find_in(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

/// A copy of the keys, for a loop that may erase.
template <typename Map>
std::vector<typename Map::key_type> keys_of(const Map& map) {
  std::vector<typename Map::key_type> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace kvferry::detail
