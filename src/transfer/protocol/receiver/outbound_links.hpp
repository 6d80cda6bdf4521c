#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "transfer/protocol/link_watchdog.hpp"
#include "transfer/protocol/map_helpers.hpp"
#include "transfer/protocol/receiver/peer_caches.hpp"

namespace kvferry::detail {

struct RouteLane {
  std::optional<LaneChoice> choice{};  ///< Empty until the first trial has ended.
  Time next_trial{};
  Duration retry_interval = std::chrono::minutes(1);
};

struct OutboundLink {
  std::string address;
  LinkWatchdog watchdog;
  PeerCaches caches;
  std::map<Route, RouteLane> lanes;
};

/// The receiver's links: one to each source's address, opened on first use and then kept.
class OutboundLinks {
 public:
  explicit OutboundLinks(ProtocolState& state) : state_(&state) {}

  /// An error if connecting to all of `sources` would exceed the limit on peers.
  [[nodiscard]] std::optional<Error> check_peer_limit(
      const std::vector<std::string>& sources) const;
  /// The link to `address`. If there is none, connects and sends Hello.
  LinkId find_or_connect(const std::string& address);
  /// Sends a message that belongs to no transfer. No handle can carry an error, so a source over
  /// the limit on peers is only logged.
  void send_to_sources(const std::vector<std::string>& sources, const Message& message);
  void remove(LinkId id);
  /// The route's lane, or null until it is known. The first call for a route emits OpenLane. So
  /// does a later one, ever more rarely, if a faster lane has failed: the cause may have passed.
  const LaneChoice* lane_for(const Route& route);
  /// Returns false if the link is gone.
  bool record_lane(event::LaneOpened opened);

  OutboundLink* find(LinkId id) { return find_in(links_, id); }
  OutboundLink& at(LinkId id) { return links_.at(id); }
  [[nodiscard]] std::vector<LinkId> ids() const { return keys_of(links_); }

 private:
  ProtocolState* state_;
  std::map<LinkId, OutboundLink> links_;
  std::map<std::string, LinkId> by_address_;
  LinkId last_id_ = 0;
};

}  // namespace kvferry::detail
