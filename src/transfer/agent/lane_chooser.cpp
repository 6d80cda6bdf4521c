#include "transfer/agent/lane_chooser.hpp"

#include <algorithm>
#include <utility>

#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {
namespace {

using Step = LaneTrial::Step;

// A read on a fabric that does not reach the peer may take minutes to fail.
Duration probe_timeout(Duration timeout) {
  return std::max<Duration>(timeout / 3, std::chrono::seconds(1));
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
  if (!found->second.trial) go_on(route.link);
}

/// Starts the link's next step, or reports the end of a trial and starts the next trial.
void LaneChooser::go_on(LinkId link) {
  Peer& peer = peers_.at(link);
  while (!peer.routes.empty()) {
    if (!peer.trial)
      peer.trial.emplace(peer.routes.front(), parts_.lanes->preferred(peer.same_host));
    if (const Step* step = peer.trial->step()) {
      start_step(link, peer, *step);
      return;
    }
    parts_.context.loop->post([this, route = peer.routes.front(), ended = std::move(*peer.trial)] {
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
  EventLoop& loop = *parts_.context.loop;
  try {
    static_cast<void>(parts_.lanes->at(step.lane));
  } catch (const Error& error) {
    loop.post([end = step_ender(link, true), cause = concat("at the receiver, ", error.what())] {
      end(cause);
    });
    return;
  }
  peer.step_started = Clock::now();
  peer.awaits_answer = true;
  const Memory memory = staging_memory(peer.routes.front().source, step.through_device);
  if (step.kind != Step::Kind::probe) {
    // The link's watchdog bounds the wait for the offer.
    parts_.links->send(link, frame::LaneRequest{.lane = step.lane,
                                                .memory = memory,
                                                .dry_run = step.kind == Step::Kind::dry_run});
    return;
  }
  parts_.links->send(
      link, frame::ProbeRequest{.lane = step.lane, .memory = memory, .bytes = step.probe_bytes});
  peer.deadline =
      loop.at(peer.step_started + probe_timeout(parts_.context.timeout),
              [end = step_ender(link, true)] { end("a trial read did not end in time"); });
}

/// A function that ends the link's current step, unless that step or the link has ended by then.
Lane::Done LaneChooser::step_ender(LinkId link, bool whole_lane) {
  return
      [this, link, whole_lane, number = peers_.at(link).step_number](const std::string& failure) {
        const auto found = peers_.find(link);
        if (found == peers_.end() || found->second.step_number != number) return;
        Peer& peer = found->second;
        ++peer.step_number;
        peer.awaits_answer = false;
        peer.deadline.reset();
        if (failure.empty()) {
          peer.trial->step_succeeded(Clock::now() - peer.step_started);
        } else {
          // This ends a read that is stuck, and lets the lane connect afresh for other memory.
          const Step& step = *peer.trial->step();
          if (step.kind == Step::Kind::probe) parts_.lanes->at(step.lane).remove_link(link);
          peer.trial->step_failed(failure, whole_lane);
        }
        go_on(link);
      };
}

void LaneChooser::on_offer(LinkId link, const frame::LaneOffer& offer) {
  Peer& peer = peers_.at(link);
  require(std::exchange(peer.awaits_answer, false), "a lane is offered that was not asked for");
  const Step& step = *peer.trial->step();
  const Lane::Done end = step_ender(link);
  if (!offer.refusal.empty()) {
    end("at the sender, " + offer.refusal);
    return;
  }
  require(step.kind != Step::Kind::probe, "a lane is offered in place of a probe");
  try {
    parts_.lanes->at(step.lane).connect(peer.routes.front(), peer.address, offer.details, end);
  } catch (const Error& error) {
    end(error.what());
  }
}

void LaneChooser::on_probe(ChunkExchange::Incoming& incoming) {
  const LinkId link = incoming.link;
  Peer& peer = peers_.at(link);
  const Step* step = peer.awaits_answer ? peer.trial->step() : nullptr;
  if (step == nullptr || step->lane != incoming.chunk.lane ||
      step->probe_bytes != incoming.chunk.bytes) {
    parts_.chunks->release(incoming);  // Its step has timed out.
    return;
  }
  peer.awaits_answer = false;
  Payload target;
  try {
    const Memory memory = staging_memory(peer.routes.front().destination, step->through_device);
    target = parts_.probes->payload(memory, step->probe_bytes);
  } catch (const Error& error) {
    parts_.chunks->release(incoming);
    step_ender(link)(error.what());
    return;
  }
  parts_.chunks->read(incoming, target, step_ender(link));
}

}  // namespace kvferry::detail
