#include "transfer/protocol/receiver/outbound_links.hpp"

namespace kvferry::detail {

std::optional<Error> OutboundLinks::check_peer_limit(
    const std::vector<std::string>& sources) const {
  std::size_t peers = links_.size();
  for (const std::string& address : sources) peers += by_address_.contains(address) ? 0U : 1U;
  if (peers <= state_->options.max_peers) return std::nullopt;
  return Error(ErrorCode::invalid_argument,
               concat("this agent would read from ", peers, " peers; the limit is ",
                      state_->options.max_peers));
}

LinkId OutboundLinks::find_or_connect(const std::string& address) {
  if (const LinkId* known = find_in(by_address_, address)) return *known;
  const LinkId id = by_address_[address] = ++last_id_;
  links_[id].address = address;
  links_[id].watchdog = LinkWatchdog(state_->now);
  state_->emit(action::Connect{.link = id, .address = address});
  state_->send(id, message::Hello{state_->timeout_ms()});
  return id;
}

void OutboundLinks::send_to_sources(const std::vector<std::string>& sources,
                                    const Message& message) {
  for (const std::string& address : sources) {
    if (const auto error = check_peer_limit({address})) {
      state_->emit(
          action::ReportLoss{.role = Role::receiver, .peer = address, .reason = error->what()});
    } else {
      state_->send(find_or_connect(address), message);
    }
  }
}

const LaneChoice* OutboundLinks::lane_for(const Route& route) {
  RouteLane& lane = links_.at(route.link).lanes[route];
  if (lane.next_trial <= state_->now) {
    lane.next_trial = kNever;
    state_->emit(action::OpenLane{route});
  }
  return lane.choice ? &*lane.choice : nullptr;
}

bool OutboundLinks::record_lane(event::LaneOpened opened) {
  OutboundLink* link = find(opened.route.link);
  if (link == nullptr) return false;
  RouteLane& lane = link->lanes.at(opened.route);
  if (!opened.choice.reason.empty()) {
    lane.next_trial = state_->now + lane.retry_interval;
    lane.retry_interval = std::min(2 * lane.retry_interval, kMaxDuration);
  }
  lane.choice = std::move(opened.choice);
  return true;
}

void OutboundLinks::remove(LinkId id) {
  by_address_.erase(links_.at(id).address);
  links_.erase(id);
}

}  // namespace kvferry::detail
