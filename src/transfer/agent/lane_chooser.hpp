#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "transfer/agent/chunk_exchange.hpp"
#include "transfer/agent/lane_trial.hpp"
#include "transfer/agent/probe_buffers.hpp"

namespace kvferry::detail {

/// The receiver's side of setting up lanes: carries out the steps of each route's LaneTrial with
/// the link's peer. A link's routes take turns. Callbacks come only from the EventLoop.
class LaneChooser {
 public:
  struct Parts {
    ConnectionContext context;
    Links* links;
    LaneSet* lanes;
    ChunkExchange* chunks;
    ProbeBuffers* probes;
  };

  struct Callbacks {
    std::function<void(const Route&, LaneChoice)> on_choice;
    /// No lane works, so the link is of no use.
    std::function<void(LinkId, const Error&)> on_failure;
  };

  LaneChooser(const Parts& parts, Callbacks callbacks)
      : parts_(parts), callbacks_(std::move(callbacks)) {}

  void add_link(LinkId link, const Address& peer);
  void set_peer_host(LinkId link, const std::string& host);
  void remove_link(LinkId link) { peers_.erase(link); }

  void choose(const Route& route);
  /// These two throw if the peer broke the protocol.
  void on_answer(LinkId link, const frame::LaneAnswer& answer);
  void on_probe(ChunkExchange::Incoming& incoming);

 private:
  using Step = LaneTrial::Step;
  using Scope = LaneTrial::FailureScope;

  struct Peer {
    Address address;
    bool same_host = false;
    std::deque<Route> routes{};  ///< The first is on trial.
    std::optional<LaneTrial> trial{};
    std::uint64_t step_number =
        0;  ///< Tells the end of the current step from that of an earlier one.
    Time step_started{};
    bool awaits_answer = false;
    EventLoop::Subscription timer{};
    std::shared_ptr<const Payload> probe_target{};
    std::set<LaneKind> lanes_in_use{};  ///< Those that earlier trials have chosen.
  };

  void advance(LinkId link);
  void start_step(LinkId link, Peer& peer, const Step& step);
  void start_probe(LinkId link, Peer& peer, const Step& step);
  Lane::Done make_step_callback(LinkId link, Scope scope);

  Parts parts_;
  Callbacks callbacks_;
  std::map<LinkId, Peer> peers_;
};

}  // namespace kvferry::detail
