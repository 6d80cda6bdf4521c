// A simulated network, on which tests drive real Protocol state machines.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "support/random.hpp"
#include "transfer/protocol/protocol.hpp"
#include "transport/ipc/exporter.hpp"

namespace kvferry::test {

/// Throws unless `holds`. `rule` is the number of a guarantee in docs/failures.md.
inline void check_rule(bool holds, int rule, std::string_view violation) {
  if (!holds) throw std::logic_error(detail::concat("rule ", rule, " is broken: ", violation));
}

/// A send or a receive on a Network.
struct Transfer {
  std::size_t node = 0;
  detail::TransferId id = 0;
  bool done = false;
  Stats stats{};
  std::optional<Error> error{};
  std::string meta{};
  std::function<void()> on_finish{};  ///< Called when the caller may reuse the blocks.
};

/// Several Protocols connected in memory, on a clock that only `advance` moves.
///
/// Everything that a Driver would do asynchronously is a step. Steps run in a seeded random order,
/// except that the messages of one link stay in order. An operation touches memory as late as
/// possible, when it ends. The network throws if a running operation's region is free or used by
/// another operation, if a chunk is released while it is scattered, or if a transfer finishes
/// twice.
class Network {
 public:
  enum class Kind : std::uint8_t { message, map, lane, gather, announce, read, sent, write, sum };

  struct Step {
    Kind kind = Kind::message;
    std::size_t node = 0;  ///< The node on which the step runs.
    detail::LinkId link = 0;
    std::function<void()> run;
  };

  static constexpr detail::Duration kTimeout = std::chrono::seconds(1);
  static constexpr detail::Duration kTtl = std::chrono::seconds(60);

  /// The smallest arena, and `kTimeout`.
  static detail::ProtocolOptions options();
  static std::string address(std::size_t node) { return "node" + std::to_string(node); }

  explicit Network(std::size_t nodes, std::uint64_t seed = 0);
  std::size_t add(const detail::ProtocolOptions& chosen);

  Transfer& send(std::size_t node, const std::string& key, const Span& span,
                 detail::Duration ttl = kTtl, bool ready = true, detail::Duration max_ttl = {});
  Transfer& receive(std::size_t node, const std::string& key, const Span& span,
                    const std::vector<std::size_t>& sources, int receivers = 1, bool ready = true);
  void renew(std::size_t node, const std::string& key, std::size_t source);
  void recall(std::size_t node, const std::string& key);
  void decline(std::size_t node, const std::string& key, std::size_t source, int receivers = 1);
  void cancel(const Transfer& transfer);
  /// Reports that the transfer's stream has finished and, for a send, that all cells are written.
  void make_ready(const Transfer& transfer);
  void make_ready(const Transfer& sent, detail::Readiness more, std::string meta = {});
  void close(std::size_t node);
  /// Breaks the links of a node. Each end learns of the break in a step of its own.
  void cut(std::size_t node);
  /// Ends a node's process, and its transfers with it. Unless `noticed`, its peers are not told.
  void crash(std::size_t node, bool noticed);
  /// Starts a new process at the same address.
  void restart(std::size_t node);
  [[nodiscard]] bool is_up(std::size_t node) const { return nodes_.at(node).up; }
  /// Links get this lane from now on. By default chunks are read, as on TCP, UCX and NIXL.
  void use_lane(detail::LaneKind lane, std::string why_no_faster = {}) {
    lane_ = {.lane = lane, .reason = std::move(why_no_faster)};
  }
  /// Flips a bit in the next chunk that is read.
  void damage_next_chunk() { damaging_ = true; }
  /// The next gather, write or mapping of this kind does nothing, and reports an error.
  void fail_next(Kind kernel) { failing_.insert(kernel); }

  /// Restarts the nodes that are down, and undoes `fail_next`.
  void clear_faults();

  /// Runs one step. Returns false if no step can run.
  bool step();
  /// Runs all steps that are not held, and those that follow from them.
  void settle();
  /// Lets time pass, settling after each tick.
  void advance(detail::Duration duration);
  /// Lets time pass while no step runs.
  void delay(detail::Duration duration);

  /// A step waits for as long as `rule` returns true for it.
  void hold(std::function<bool(const Step&)> rule) { held_ = std::move(rule); }
  void hold(Kind kind);
  void hold_nothing() { held_ = nullptr; }
  /// The node runs no steps and gets no ticks, like a process that was stopped.
  void freeze(std::size_t node) { frozen_.insert(node); }
  void thaw(std::size_t node) { frozen_.erase(node); }
  /// Ends `hold` and `freeze`, and settles.
  void release();
  /// `change` sees every message as it is sent, and may modify it.
  void tamper(std::function<void(std::string&)> change) { tamper_ = std::move(change); }

  [[nodiscard]] std::size_t pending(Kind kind) const;
  [[nodiscard]] const detail::Protocol& protocol(std::size_t node) const {
    return *nodes_.at(node).protocol;
  }
  [[nodiscard]] const std::vector<detail::action::ReportLoss>& losses() const { return losses_; }
  /// Describes what is still open. Empty once every transfer has finished, no operation is under
  /// way and every region is free.
  [[nodiscard]] std::string leftovers() const;

 private:
  using LinkEnd = std::pair<std::size_t, detail::LinkId>;

  struct Node {
    explicit Node(detail::ProtocolOptions chosen);

    detail::ProtocolOptions options;
    std::optional<detail::Protocol> protocol;
    bool up = true;
    std::vector<std::byte> arena;
    std::map<std::uint64_t, std::uint64_t> busy;  ///< The start and stop of regions in operations.
  };

  struct SentChunk {
    std::size_t sender = 0;
    detail::action::SendChunk chunk;
    /// The end of the send is on its way to the sender, which may then reuse the region.
    bool ended = false;
    bool borrowed = false;  ///< The receiver's scatter is reading the region.
  };

  Transfer& open(std::size_t node);
  void dispatch(std::size_t node, detail::ProtocolEvent event);
  void add_step(Kind kind, LinkEnd end, std::function<void()> run);
  void deliver_in_order(LinkEnd end, detail::ProtocolEvent event);
  void close_end(LinkEnd end);
  void end_chunk_send(SentChunk& sent, const std::optional<Error>& error);
  std::byte* occupy(std::size_t node, const detail::ArenaRegion& region);

  void perform(std::size_t node, const detail::action::Connect& connect);
  void perform(std::size_t node, const detail::action::Disconnect& disconnect);
  void perform(std::size_t node, const detail::action::SendMessage& send);
  void perform(std::size_t node, const detail::action::MapCache& request);
  void perform(std::size_t node, const detail::action::OpenLane& open);
  void perform(std::size_t node, const detail::action::RunPlan& run);
  void perform(std::size_t node, const detail::action::ComputeChecksum& sum);
  static void perform(std::size_t /*node*/, const detail::action::WakeWaiter& /*wake*/) {}
  void perform(std::size_t node, const detail::action::ReportLoss& loss);
  void perform(std::size_t node, const detail::action::SendChunk& send);
  void perform(std::size_t node, const detail::action::ReadChunk& read);
  void perform(std::size_t node, const detail::action::ReleaseChunk& release);
  void perform(std::size_t node, const detail::action::Finish& finish);

  Random random_;
  detail::Time now_;
  std::deque<Node> nodes_;
  std::deque<Transfer> transfers_;
  std::deque<SentChunk> sent_chunks_;
  std::deque<Step> steps_;
  std::map<LinkEnd, LinkEnd> peers_;  ///< Maps each open end of a link to the other end.
  detail::LinkId last_inbound_ = detail::kInbound;
  std::set<std::size_t> frozen_;
  std::set<Kind> failing_;
  bool damaging_ = false;
  detail::LaneChoice lane_;
  detail::Exporter exporter_{true};
  std::vector<detail::action::ReportLoss> losses_;
  std::function<bool(const Step&)> held_;
  std::function<void(std::string&)> tamper_;
};

}  // namespace kvferry::test
