#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "kvferry/agent.hpp"
#include "transfer/protocol/events.hpp"

namespace kvferry::detail {

/// An agent's gauges, counters and log. The agent's thread writes them, and any thread may read.
class Monitor {
 public:
  explicit Monitor(std::function<void(LogLevel, std::string_view)> log) : log_(std::move(log)) {}

  /// Escapes control characters, which keys and a peer's error texts may contain.
  void log(LogLevel level, std::string_view text) const noexcept;
  void record(Role role, const action::Finish& finish);
  void record(const action::ReportLoss& loss);
  /// Anyone can cause refusals, so all are counted but few are logged.
  void record_refusal(const std::string& peer, const std::string& reason);
  /// Logs that transfers take something `slower` than they might, once for each cause.
  void record_fallback(const std::string& slower, const std::string& cause);

  /// All metrics in Prometheus's text format. `now` supplies the gauges.
  [[nodiscard]] std::string exposition(const std::string& address, const AgentStats& now) const;

  std::atomic<std::uint64_t> arena_bytes{0};
  std::atomic<std::uint64_t> arena_bytes_in_use{0};
  std::atomic<std::uint64_t> connections{0};

 private:
  static constexpr std::array kBounds{1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05,
                                      0.1,  0.25,   0.5,  1.0,  2.5,    5.0,  10.0, 30.0};
  static constexpr std::array kResults{"invalid_argument", "mismatch", "timeout", "peer_lost",
                                       "cancelled",        "system",   "ok"};
  static constexpr std::array kPaths{"direct", "staged", "mixed"};
  static constexpr auto kLanes =
      std::apply([](auto... names) { return std::array{names..., "mixed"}; }, kLaneNames);

  struct Histogram {
    void add(double seconds);
    void print(std::ostream& out, std::string_view name, const std::string& labels) const;

    std::array<std::uint64_t, kBounds.size() + 1> counts{};
    double sum = 0;
  };

  struct RoleCounters {
    std::array<std::uint64_t, kResults.size()> transfers{};
    std::array<std::uint64_t, kPaths.size()> bytes{};
    std::array<std::uint64_t, kLanes.size()> lane_bytes{};
    std::uint64_t chunks = 0;
    std::uint64_t peers_lost = 0;
    Histogram wait;
    Histogram move;
  };

  std::function<void(LogLevel, std::string_view)> log_;
  mutable std::mutex mutex_;
  std::array<RoleCounters, 2> by_role_;
  std::atomic<std::uint64_t> refusals_{0};
  // Only the agent's thread uses these.
  Time next_refusal_line_{};
  std::uint64_t unlogged_refusals_ = 0;
  std::set<std::string> logged_fallbacks_;
};

}  // namespace kvferry::detail
