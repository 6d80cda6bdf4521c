#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transfer/protocol/peer_caches.hpp"
#include "transfer/protocol/protocol_state.hpp"
#include "transfer/protocol/routes.hpp"

namespace kvferry::detail {

/// The half of the protocol that fills spans over outbound links. A handler of a message or a
/// chunk throws if the peer broke the protocol. receiver.cpp has transfers and links, and
/// receiver_work.cpp has all that touches a cache.
class Receiver {
 public:
  explicit Receiver(ProtocolState& state) : state_(&state) {}

  void start(event::Receive receive);
  void decline(const event::Decline& decline);
  void renew(const event::Renew& renew);
  void stream_reached(TransferId id);
  void cancel(TransferId id, const Error& cause);
  void close(const Error& cause);

  void on_message(LinkId link, Message message);
  void route_found(event::MapEnded route);
  /// Returns whether it reads the chunk.
  bool chunk_announced(const event::ChunkAnnounced& chunk);
  /// Fails what the link carried. Closing it is up to the caller.
  void fail_link(LinkId link, const Error& error, bool orderly = false);
  void operation_ended(const event::OperationEnded& ended);

  /// Grants what regions there is room for, and starts direct copies and checksums.
  void start_queued_work();
  /// Returns whether it needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const;

 private:
  /// A receive's dealings with one source.
  struct ReceiveFlow {
    enum class Stage : std::uint8_t { asked, offered, moving, checking, confirming, ended };

    LinkId link = 0;
    std::string address;
    Stage stage = Stage::asked;
    Time last_progress;
    std::optional<message::Offer> offer;  ///< Until its route is known.
    std::optional<Source> source;
    Route route;
    std::string meta;
    bool checksum = false;

    // Its cells are taken in waves, each of all that has become ready since the one before.
    Readiness ready;
    Readiness taken;
    bool newly_ready_cells = true;  ///< There may be cells to take.
    std::uint64_t untaken_bytes = 0;
    bool queued = false;
    std::uint32_t writers = 0;

    // Staged: the latest wave, and counts of chunks.
    Wave wave;
    std::uint64_t granted = 0;
    std::uint64_t announced = 0;
    std::uint64_t landed = 0;

    [[nodiscard]] bool waits_for_peer() const {
      if (stage != Stage::moving) return stage == Stage::asked || stage == Stage::confirming;
      return (untaken_bytes > 0 && !newly_ready_cells) ||
             (granted > announced && announced == landed);
    }
    [[nodiscard]] bool direct() const { return stage == Stage::moving && !route.staging; }
    Share take();
  };

  struct OpenReceive {
    event::Receive receive;
    std::vector<ReceiveFlow> flows;
    Time straggler_deadline =
        kNever;  ///< After this, offers that are not needed are not waited for.
    bool planned = false;
    bool copying = false;       ///< A direct copy runs, or waits for its slot.
    std::uint32_t kernels = 0;  ///< While a kernel runs, the blocks cannot go back.
    std::optional<Error> error;
    StatsBuilder tally;
  };

  struct OutboundLink {
    std::string address;
    LinkWatchdog watchdog;
    PeerCaches caches;
  };

  struct ReceiveSlot {
    enum class Stage : std::uint8_t { free, granted, reading, scattering, copying, summing };
    Stage stage = Stage::free;
    FlowId flow;
    std::uint64_t index = 0;
    ArenaRegion region{};
    Wave wave{};
  };

  /// A transfer that has not failed and one of its flows that has not ended, or nulls.
  struct Found {
    OpenReceive* transfer = nullptr;
    ReceiveFlow* flow = nullptr;
  };

  void on(LinkId id, OutboundLink& link, message::Welcome& welcome);
  static void on(LinkId id, OutboundLink& link, message::Describe& describe);
  static void on(LinkId id, OutboundLink& link, message::Forget& forget);
  void on(LinkId id, OutboundLink& link, message::Offer& offer);
  void on(LinkId id, OutboundLink& link, message::Ready& ready);
  void on(LinkId id, OutboundLink& link, message::Confirm& confirm);
  void on(LinkId id, OutboundLink& link, message::Abort& abort);
  void on(LinkId id, OutboundLink& link, message::Beat& beat);

  [[nodiscard]] std::optional<Error> check_peers(const std::vector<std::string>& sources) const;
  void send_to_sources(const std::vector<std::string>& sources, const Message& message);
  LinkId link_to(const std::string& address);
  Found find(FlowId id);
  void open_offer(OpenReceive& transfer, ReceiveFlow& flow);
  void try_to_plan(OpenReceive& transfer);
  void follow(OpenReceive& transfer, ReceiveFlow& flow, Route route);
  void fail(OpenReceive& transfer, const ReceiveFlow* blamed, const Error& error);
  void finish_if_done(OpenReceive& transfer);
  void tick_transfer(OpenReceive& transfer, std::map<LinkId, message::Beat>& beats);

  void advance(OpenReceive& transfer);
  bool pull(OpenReceive& transfer, ReceiveFlow& flow);
  TurnResult take_turn(FlowId id);
  TurnResult start_kernel(FlowId id);
  void copy_direct(OpenReceive& transfer, ReceiveSlot& slot);
  void sum(OpenReceive& transfer, const ReceiveFlow& flow, ReceiveSlot& slot);
  [[nodiscard]] OperationId operation_of(const ReceiveSlot& slot) const;
  void landed(ReceiveSlot& slot, const std::optional<Error>& error);
  void kernel_ended(ReceiveSlot& slot, const event::OperationEnded& ended);
  void finish_reading(const OpenReceive& transfer, ReceiveFlow& flow);
  void await_confirmation(const OpenReceive& transfer, ReceiveFlow& flow, std::uint64_t checksum);
  void free_slot(ReceiveSlot& slot);

  ProtocolState* state_;
  std::map<TransferId, OpenReceive> transfers_;
  std::map<LinkId, OutboundLink> links_;
  std::map<std::string, LinkId> by_address_;
  LinkId last_link_ = 0;
  std::array<ReceiveSlot, kSlotsPerRole> slots_;
  FairQueue chunk_queue_;
  FairQueue kernels_;  ///< A flow for its checksum; with no link, a transfer's direct copy.
};

}  // namespace kvferry::detail
