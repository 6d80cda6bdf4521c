#include "transfer/protocol/receiver/receive_planner.hpp"

#include <algorithm>
#include <utility>
#include <vector>

namespace kvferry::detail {
namespace {

// Waiting for every offer spreads the load over the sources. But a slow source must not hold up a
// receive that the other sources cover.
constexpr Duration kStragglerWait = std::chrono::milliseconds(100);

/// A share for each source. Throws if the sources or their paths do not fit the destination.
std::vector<Share> elect_offered(const std::vector<const OfferedSource*>& sources,
                                 const SpanData& destination, Path option) {
  std::vector<SpanPtr> spans;
  spans.reserve(sources.size());
  for (const OfferedSource* source : sources) spans.push_back(source->span);
  std::vector<Share> shares = elect(spans, destination);
  require_usable_paths(option, sources, shares, destination);
  return shares;
}

}  // namespace

bool ReceivePlanner::open_offer(OpenReceive& receive, ReceiveFlow& flow) {
  flow.source = links_->at(flow.link).caches.open(flow.link, *flow.offer, receive.request, *state_);
  if (!flow.source) return false;
  flow.offer.reset();
  receive.straggler_deadline = std::min(receive.straggler_deadline, state_->now + kStragglerWait);
  return try_to_plan(receive);
}

bool ReceivePlanner::try_to_plan(OpenReceive& receive) {
  std::vector<const OfferedSource*> sources;
  for (const ReceiveFlow& flow : receive.flows) {
    if (flow.source) sources.push_back(&*flow.source);
  }
  const bool all_offered = sources.size() == receive.flows.size();
  if (!all_offered && state_->now < receive.straggler_deadline) {
    state_->tick_by(receive.straggler_deadline);
    return false;
  }
  std::vector<Share> shares;
  try {
    const Path path = receive.request.may_stage ? Path::automatic : state_->options.path;
    shares = elect_offered(sources, *receive.request.span, path);
  } catch (const UncoveredError& error) {
    receive.straggler_deadline = kNever;  // Only a further offer can change the outcome.
    if (all_offered) table_->fail(receive, nullptr, error);
    return false;
  } catch (const Error& error) {
    table_->fail(receive, nullptr, error);
    return false;
  }
  receive.planned = true;
  receive.stats.set_reason(reason_if_empty(*receive.request.span));
  auto share = shares.begin();
  for (ReceiveFlow& flow : receive.flows)
    assign_share(receive, flow, flow.source ? std::move(*share++) : Share{});
  return true;
}

void ReceivePlanner::assign_share(OpenReceive& receive, ReceiveFlow& flow, Share share) {
  flow.share = std::move(share);
  flow.untaken_bytes = flow.share.bytes;
  if (flow.share.bytes > 0) {
    flow.stage = ReceiveFlow::Stage::moving;
    // A staged share is counted once its lane is known.
    if (flow.moving_directly()) receive.stats.add_bytes(LaneKind::direct, flow.share.bytes);
  } else if (flow.source && unready_layer(flow.ready, *flow.source->span)) {
    // No cells are needed from this source, but its last Ready may still bring `meta`.
    table_->request_confirmation(receive, flow, 0);
  } else {
    flow.stage = ReceiveFlow::Stage::ended;
    state_->send(flow.link, message::Pass{receive.request.id});
  }
}

}  // namespace kvferry::detail
