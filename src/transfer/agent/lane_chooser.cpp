#include "transfer/agent/lane_chooser.hpp"

#include <algorithm>
#include <utility>

#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

constexpr Duration kWaitForProbeTarget = std::chrono::milliseconds(10);

// A read on a fabric that does not reach the peer may take minutes to fail.
Duration probe_timeout(Duration timeout) {
  return std::max<Duration>(timeout / 3, std::chrono::seconds(1));
}

std::string check_probe(const Payload& target) {
  try {
    return ProbeBuffers::arrived(target) ? "" : "a probe has arrived with wrong bytes";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

void LaneChooser::add_link(LinkId link, const Address& peer) {
  peers_.emplace(link, Peer{.address = peer, .same_host = peer.loopback()});
}

void LaneChooser::set_peer_host(LinkId link, const std::string& host) {
  peers_.at(link).same_host |= !host.empty() && host == this_host();
}

void LaneChooser::choose(const Route& route) {
  const auto found = peers_.find(route.link);
  if (found == peers_.end()) return;
  found->second.routes.push_back(route);
  if (!found->second.trial) advance(route.link);
}

/// Starts the link's next step, or reports the end of a trial and starts the next trial.
void LaneChooser::advance(LinkId link) {
  Peer& peer = peers_.at(link);
  EventLoop& loop = *parts_.context.loop;
  while (!peer.routes.empty()) {
    if (!peer.trial)
      peer.trial.emplace(peer.routes.front(), parts_.lanes->preferred(peer.same_host));
    if (const Step* step = peer.trial->step()) {
      try {
        start_step(link, peer, *step);
      } catch (const Error& error) {
        const auto scope = parts_.lanes->has(step->lane) ? Scope::this_memory : Scope::whole_lane;
        loop.post([end = make_step_callback(link, scope),
                   cause = concat("at the receiver, ", error.what())] { end(cause); });
      }
      return;
    }
    if (peer.trial->choice()) peer.lanes_in_use.insert(peer.trial->choice()->lane);
    loop.post([this, route = peer.routes.front(), ended = std::move(*peer.trial)] {
      if (ended.choice()) {
        callbacks_.on_choice(route, *ended.choice());
      } else {
        callbacks_.on_failure(route.link, {ErrorCode::peer_lost, ended.failures()});
      }
    });
    peer.trial.reset();
    peer.routes.pop_front();
  }
}

void LaneChooser::start_step(LinkId link, Peer& peer, const Step& step) {
  static_cast<void>(parts_.lanes->at(step.lane));  // Throws if this agent lacks the lane.
  if (step.kind == Step::Kind::probe) {
    start_probe(link, peer, step);
    return;
  }
  const Route& route = peer.routes.front();
  const bool dry_run = step.kind == Step::Kind::dry_run;
  if (!dry_run)
    parts_.lanes->register_arena(step.lane, staging_memory(route.destination, step.through_device),
                                 Role::receiver);
  // The link's watchdog bounds the wait for the answer.
  peer.awaits_answer = true;
  parts_.links->send(link,
                     frame::LaneRequest{.number = peer.step_number,
                                        .lane = step.lane,
                                        .memory = staging_memory(route.source, step.through_device),
                                        .dry_run = dry_run});
}

void LaneChooser::start_probe(LinkId link, Peer& peer, const Step& step) {
  EventLoop& loop = *parts_.context.loop;
  const Route& route = peer.routes.front();
  peer.probe_target = parts_.probes->target(staging_memory(route.destination, step.through_device),
                                            step.probe_bytes);
  peer.step_started = Clock::now();
  if (!peer.probe_target) {
    peer.timer = loop.at(peer.step_started + kWaitForProbeTarget, [this, link] { advance(link); });
    return;
  }
  peer.awaits_answer = true;
  parts_.links->send(
      link, frame::ProbeRequest{.number = peer.step_number,
                                .lane = step.lane,
                                .memory = staging_memory(route.source, step.through_device),
                                .bytes = step.probe_bytes});
  peer.timer = loop.at(peer.step_started + probe_timeout(parts_.context.timeout),
                       [end = make_step_callback(link, Scope::whole_lane)] {
                         end("a probe did not arrive in time");
                       });
}

/// A function that ends the link's current step, unless that step or the link has ended by then.
Lane::Done LaneChooser::make_step_callback(LinkId link, Scope scope) {
  return [this, link, scope, number = peers_.at(link).step_number](const std::string& failure) {
    const auto found = peers_.find(link);
    if (found == peers_.end() || found->second.step_number != number) return;
    Peer& peer = found->second;
    ++peer.step_number;
    peer.awaits_answer = false;
    peer.timer.reset();
    peer.probe_target.reset();
    if (failure.empty()) {
      peer.trial->step_succeeded(Clock::now() - peer.step_started);
    } else {
      // This ends a read that is stuck, and lets the lane connect afresh for other memory.
      const Step& step = *peer.trial->step();
      if (step.kind == Step::Kind::probe && !peer.lanes_in_use.contains(step.lane))
        parts_.lanes->at(step.lane).remove_link(link);
      peer.trial->step_failed(failure, scope);
    }
    advance(link);
  };
}

void LaneChooser::on_answer(LinkId link, const frame::LaneAnswer& answer) {
  Peer& peer = peers_.at(link);
  if (answer.number < peer.step_number) return;  // Its step has timed out.
  require(answer.number == peer.step_number && std::exchange(peer.awaits_answer, false),
          "it answers a request that was not made");
  const Step* step = peer.trial->step();
  const Lane::Done end = make_step_callback(link, Scope::this_memory);
  if (!answer.refusal.empty()) {
    end("at the sender, " + answer.refusal);
    return;
  }
  require(step->kind != Step::Kind::probe, "a lane is offered in place of a probe");
  try {
    parts_.lanes->at(step->lane)
        .connect({.route = peer.routes.front(),
                  .peer = peer.address,
                  .details = answer.details,
                  .dry_run = step->kind == Step::Kind::dry_run},
                 end);
  } catch (const Error& error) {
    end(error.what());
  }
}

void LaneChooser::on_probe(ChunkExchange::Incoming& incoming) {
  const LinkId link = incoming.link;
  const frame::Chunk& chunk = incoming.chunk;
  Peer& peer = peers_.at(link);
  const Step* step =
      chunk.tag.index == peer.step_number && peer.awaits_answer ? peer.trial->step() : nullptr;
  if (step == nullptr || step->kind != Step::Kind::probe || step->lane != chunk.lane ||
      step->probe_bytes != chunk.bytes) {
    parts_.chunks->release(incoming);
    return;
  }
  peer.awaits_answer = false;
  parts_.chunks->read(
      incoming, *peer.probe_target,
      [end = make_step_callback(link, Scope::this_memory), target = peer.probe_target](
          const std::string& failure) { end(failure.empty() ? check_probe(*target) : failure); });
}

}  // namespace kvferry::detail
