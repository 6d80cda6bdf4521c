// What the protocol's two halves, Sender and Receiver, have in common.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory_resource>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/agent.hpp"
#include "transfer/events.hpp"

namespace kvferry::detail {

struct ProtocolOptions {
  std::string secret;
  Path path = Path::automatic;
  std::uint64_t arena_bytes = 0;
  Duration timeout = std::chrono::seconds(30);
};

/// The chunks that each role may have in flight.
constexpr std::uint32_t kChunkSlots = 32;
/// The direct copies that may run at once. Each can fill the GPU alone.
constexpr std::uint32_t kDirectSlots = 4;

/// The state that both halves work on.
struct Ground {
  explicit Ground(ProtocolOptions chosen)
      : options(std::move(chosen)), credits(options.arena_bytes) {
    keep_pace_with(timeout_ms());
  }

  void say(LinkId link, Message message) {
    act(action::Say{.link = link, .message = std::move(message)});
  }
  void act(Action action) { actions.push_back(std::move(action)); }
  void tick_by(Time time) { next_tick = std::min(next_tick, time); }

  /// Tells the peer why, unless it is the cause, and closes the link.
  void hang_up(LinkId link, const Error& error) {
    const bool listening = error.code() != ErrorCode::timeout;
    if (listening) say(link, message::Goodbye{.code = error.code(), .reason = error.what()});
    act(action::Disconnect{.link = link, .linger = listening});
  }

  [[nodiscard]] bool stalled_since(Time time) const { return now - time >= options.timeout; }
  [[nodiscard]] Error stall(const char* what) const {
    return {ErrorCode::timeout, concat(what, " within ", seconds(options.timeout), " s")};
  }

  [[nodiscard]] std::int64_t timeout_ms() const {
    return std::chrono::ceil<std::chrono::milliseconds>(options.timeout).count();
  }
  /// Beats must come several times within the shortest timeout on either side of any link.
  void keep_pace_with(std::int64_t milliseconds) {
    const auto quarter =
        std::chrono::milliseconds(std::clamp<std::int64_t>(milliseconds / 4, 2, 1000));
    beat_interval = std::min<Duration>(beat_interval, quarter);
  }

  ProtocolOptions options;
  Credits credits;
  std::vector<Action> actions;
  Time now;
  Time next_tick = kNever;
  Duration beat_interval = kLongest;
};

/// Watches over one link: that it is greeted, and that chunks on it keep arriving.
struct LinkWatch {
  bool greeted = false;
  std::uint32_t chunks = 0;  ///< In the transport's hands.
  Time since;                ///< It opened, got its first chunk, or finished its last.

  void chunk_started(Time now) {
    if (chunks++ == 0) since = now;
  }
  void chunk_ended(Time now) {
    --chunks;
    since = now;
  }
  [[nodiscard]] bool waiting() const { return !greeted || chunks > 0; }

  [[nodiscard]] std::optional<Error> check(const Ground& ground) const {
    if (!waiting() || !ground.stalled_since(since)) return std::nullopt;
    return ground.stall(greeted ? "no chunk got through" : "the peer did not answer");
  }
};

/// Gathers a transfer's Stats.
class Tally {
 public:
  explicit Tally(Time start = {}) : start_(start) {}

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

/// One transfer on one link.
struct FlowId {
  LinkId link = 0;
  TransferId transfer = 0;

  bool operator==(const FlowId&) const = default;
};

/// Flows that wait for a region. Each gets one and goes to the back, and nobody passes the one in
/// front: so a large chunk is not starved. Turning allocates nothing once warm.
class Turns {
 public:
  [[nodiscard]] bool empty() const { return flows_.empty(); }
  [[nodiscard]] FlowId front() const { return flows_.front(); }
  void pop() { flows_.pop_front(); }
  void push(FlowId flow) { flows_.push_back(flow); }

 private:
  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::deque<FlowId> flows_{&memory_};
};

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
