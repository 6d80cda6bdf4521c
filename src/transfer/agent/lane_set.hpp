#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/agent.hpp"
#include "staging/arena.hpp"
#include "transport/ipc/shared_memory_lane.hpp"
#include "transport/tcp/tcp_lane.hpp"

namespace kvferry::detail {

/// The lanes that an agent's options and its host allow.
class LaneSet {
 public:
  /// Throws for a library that was asked for and cannot be loaded. A lane that cannot start is no
  /// error: `at` then gives the cause.
  LaneSet(const AgentOptions& options, const Address& listen, const ConnectionContext& context,
          Arenas& arenas);

  /// The lanes that are worth a trial, best first. TCP is always the last.
  [[nodiscard]] std::vector<LaneKind> preferred(bool same_host) const;

  [[nodiscard]] bool has(LaneKind kind) const { return lanes_.contains(kind); }
  /// Throws the reason if this agent does not have the lane.
  [[nodiscard]] Lane& at(LaneKind kind) const;
  [[nodiscard]] TcpLane& tcp() const { return static_cast<TcpLane&>(at(LaneKind::tcp)); }
  [[nodiscard]] SharedMemoryLane& shared_memory() const {
    return static_cast<SharedMemoryLane&>(at(LaneKind::shared_memory));
  }

  /// If the lane needs registered memory: makes the arena and registers it, so that a lack of
  /// either shows in the lane's trial.
  void register_arena(LaneKind kind, Memory memory, Role role);

  void remove_link(LinkId link);
  bool poll();
  Time prepare_to_sleep();

 private:
  void try_to_start(LaneKind kind, const std::function<std::unique_ptr<Lane>()>& start);

  std::string transport_;
  Arenas* arenas_;
  std::vector<LaneKind> preferred_;
  std::map<LaneKind, std::unique_ptr<Lane>> lanes_;
  std::map<LaneKind, std::string> failures_;
};

}  // namespace kvferry::detail
