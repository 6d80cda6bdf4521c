#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transfer/protocol/protocol_state.hpp"
#include "transfer/protocol/recent_keys.hpp"

namespace kvferry::detail {

/// The half of the protocol that serves offers on inbound links. A handler of a message throws if
/// the peer broke the protocol. sender.cpp has keys and links, and sender_work.cpp has all that
/// reads a cache.
class Sender {
 public:
  explicit Sender(ProtocolState& state) : state_(&state) {}

  void start(event::Send send);
  void make_ready(event::Ready ready);
  void cancel(TransferId id, const Error& cause);
  void recall(const std::string& key);
  void close(const Error& cause);

  void accept(LinkId link, std::string peer);
  void on_message(LinkId link, Message message);
  /// Fails what the link carried. Closing it is up to the caller.
  void fail_link(LinkId link, const Error& error, bool orderly = false);
  void operation_ended(const event::OperationEnded& ended);

  /// Starts what gathers and checksums there is room for.
  void start_queued_work();
  /// Returns whether it needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const;

 private:
  /// The receivers of one key so far.
  struct ReceiverCount {
    int receivers = 0;  ///< 0 until the first one says.
    int finished = 0;
    std::vector<LinkId> links;  ///< Each counts once.
    std::optional<Error> error;
  };

  /// A key that is on offer, or that receivers wait for.
  struct SendEntry {
    std::string key;
    std::optional<event::Send> send;
    Readiness ready;
    bool whole = false;  ///< All of it is ready.
    Time expires;
    Time latest_expiry;  ///< No renewal reaches past it.
    bool renewed = false;
    ReceiverCount roll;
    std::vector<FlowId> readers;
    std::uint32_t kernels = 0;  ///< While one runs, the blocks cannot go back.
    bool ending = false;
    StatsBuilder tally;
  };

  struct SendFlow {
    SendEntry* entry = nullptr;
    bool queued = false;
    Time last_progress;
    std::vector<Wave> waves;  ///< Those with chunks that are still to start.
    std::uint64_t bytes = 0;
    std::uint64_t checked_bytes = 0;
    // Counts of chunks.
    std::uint64_t pulled = 0;
    std::uint64_t granted = 0;
    std::uint64_t started = 0;
    std::uint64_t held_bytes = 0;
    std::uint32_t operations = 0;
    std::optional<message::Done> done;  ///< Until all is ready, and its checksum is taken.

    [[nodiscard]] bool waits_for_peer() const {
      return entry->whole && started >= granted && operations == 0 && !done;
    }
  };

  struct InboundLink {
    std::string peer;
    LinkWatchdog watchdog;
    TransferId last_asked = 0;
    std::map<TransferId, SendFlow> readers;
    std::map<std::uint64_t, std::weak_ptr<const CacheData>> described;
  };

  struct SendSlot {
    enum class Stage : std::uint8_t { free, gathering, gathered, sending, summing };
    Stage stage = Stage::free;
    FlowId flow;
    std::uint64_t index = 0;
    ArenaRegion region{};
    bool granted = false;
    SendEntry* entry = nullptr;  ///< While a kernel runs.
  };

  void on(LinkId id, InboundLink& link, const message::Hello& hello);
  void on(LinkId id, InboundLink& link, const message::Ask& ask);
  void on(LinkId id, InboundLink& link, const message::Decline& decline);
  void on(LinkId id, InboundLink& link, const message::Renew& renew);
  void on(LinkId id, InboundLink& link, const message::Pull& pull);
  void on(LinkId id, InboundLink& link, const message::Grant& grant);
  void on(LinkId id, InboundLink& link, const message::Done& done);
  void on(LinkId id, InboundLink& link, const message::Pass& pass);
  void on(LinkId id, InboundLink& link, const message::Abort& abort);
  void on(LinkId id, InboundLink& link, const message::Beat& beat);

  SendFlow* find(FlowId flow);
  SendEntry& entry_of(const std::string& key);
  SendEntry& admit(LinkId link, const std::string& key, int receivers);
  void offer(FlowId flow);
  void confirm(FlowId flow, std::uint64_t direct_bytes);
  void abort(FlowId flow, const Error& error);
  void release(FlowId flow, const std::optional<Error>& error);
  void finish_if_done(SendEntry& entry);
  void end(SendEntry& entry, const Error& cause);
  void forget(FlowId flow);
  void expire(SendEntry& entry);
  bool tick_link(LinkId id);

  static std::uint64_t require_on_offer(const std::vector<Box>& boxes, const SendEntry& entry);
  TurnResult take_turn(FlowId flow);
  bool gather(FlowId flow, SendFlow& reader);
  void gather_ahead(FlowId from);
  void transmit(SendSlot& slot);
  void answer_done(FlowId flow);
  TurnResult start_sum(FlowId flow);
  [[nodiscard]] OperationId operation_of(const SendSlot& slot) const;
  void gathered(SendSlot& slot);
  void summed(SendSlot& slot, std::uint64_t checksum);
  void free_slot(SendSlot& slot);

  ProtocolState* state_;
  std::unordered_map<std::string, SendEntry> entries_;
  std::map<TransferId, SendEntry*> sends_;
  RecentKeys<ReceiverCount> unsent_;  ///< Receivers may come, and even finish, before the send.
  RecentKeys<Error> ended_;           ///< What to tell a receiver that comes too late.
  std::map<LinkId, InboundLink> links_;
  std::array<SendSlot, kSlotsPerRole> slots_;
  FairQueue chunk_queue_;
  FairQueue sums_;
  std::optional<FlowId> last_served_;
};

}  // namespace kvferry::detail
