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
  explicit Receiver(Ground& ground) : ground_(&ground) {}

  void start(event::Receive receive);
  void decline(const event::Decline& decline);
  void renew(const event::Renew& renew);
  void stream_reached(TransferId id);
  void cancel(TransferId id, const Error& cause);
  void close(const Error& cause);

  void hear(LinkId link, Message message);
  void route_found(event::RouteFound route);
  /// Returns whether it reads the chunk.
  bool chunk_announced(const event::ChunkAnnounced& chunk);
  /// Fails what the link carried. Closing it is up to the caller.
  void drop(LinkId link, const Error& error, bool orderly = false);
  void operation_ended(const event::OperationEnded& ended);

  /// Grants what regions there is room for, and starts direct copies and checksums.
  void pump();
  /// Returns whether it needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const;

 private:
  /// A receive's dealings with one source.
  struct Flow {
    enum class Stage : std::uint8_t { asked, offered, moving, checking, confirming, ended };

    LinkId link = 0;
    std::string address;
    Stage stage = Stage::asked;
    Time heard;
    std::optional<message::Offer> offer;  ///< Until its route is known.
    std::optional<Source> source;
    Route route;
    std::string meta;
    bool checksum = false;

    // Its cells are taken in waves, each of all that has become ready since the one before.
    Readiness ready;
    Readiness taken;
    bool news = true;  ///< There may be cells to take.
    std::uint64_t untaken_bytes = 0;
    bool has_turn = false;
    std::uint32_t writers = 0;

    // Staged: the latest wave, and counts of chunks.
    Wave wave;
    std::uint64_t granted = 0;
    std::uint64_t announced = 0;
    std::uint64_t landed = 0;

    [[nodiscard]] bool waits_for_peer() const {
      if (stage != Stage::moving) return stage == Stage::asked || stage == Stage::confirming;
      return (untaken_bytes > 0 && !news) || (granted > announced && announced == landed);
    }
    [[nodiscard]] bool direct() const { return stage == Stage::moving && !route.staging; }
    Share take();
  };

  struct Transfer {
    event::Receive receive;
    std::vector<Flow> flows;
    Time patience = kNever;  ///< After this, offers that are not needed are not waited for.
    bool planned = false;
    bool copying = false;       ///< A direct copy runs, or waits for its slot.
    std::uint32_t kernels = 0;  ///< While a kernel runs, the blocks cannot go back.
    std::optional<Error> error;
    Tally tally;
  };

  struct Link {
    std::string address;
    LinkWatch watch;
    PeerCaches caches;
  };

  struct Slot {
    enum class Stage : std::uint8_t { free, granted, reading, scattering, copying, summing };
    Stage stage = Stage::free;
    FlowId flow;
    std::uint64_t index = 0;
    Region region{};
    Wave wave{};
  };

  /// A transfer that has not failed and one of its flows that has not ended, or nulls.
  struct Found {
    Transfer* transfer = nullptr;
    Flow* flow = nullptr;
  };

  void on(LinkId id, Link& link, message::Welcome& welcome);
  static void on(LinkId id, Link& link, message::Describe& describe);
  static void on(LinkId id, Link& link, message::Forget& forget);
  void on(LinkId id, Link& link, message::Offer& offer);
  void on(LinkId id, Link& link, message::Ready& ready);
  void on(LinkId id, Link& link, message::Confirm& confirm);
  void on(LinkId id, Link& link, message::Abort& abort);
  void on(LinkId id, Link& link, message::Beat& beat);

  [[nodiscard]] std::optional<Error> check_peers(const std::vector<std::string>& sources) const;
  void tell(const std::vector<std::string>& sources, const Message& message);
  LinkId link_to(const std::string& address);
  Found find(FlowId id);
  void open_offer(Transfer& transfer, Flow& flow);
  void try_to_plan(Transfer& transfer);
  void follow(Transfer& transfer, Flow& flow, Route route);
  void fail(Transfer& transfer, const Flow* culprit, const Error& error);
  void settle(Transfer& transfer);
  void tick_transfer(Transfer& transfer, std::map<LinkId, message::Beat>& beats);

  void advance(Transfer& transfer);
  bool pull(Transfer& transfer, Flow& flow);
  Turn take_turn(FlowId id);
  Turn start_kernel(FlowId id);
  void copy_direct(Transfer& transfer, Slot& slot);
  void sum(Transfer& transfer, const Flow& flow, Slot& slot);
  [[nodiscard]] OperationId operation_of(const Slot& slot) const;
  void landed(Slot& slot, const std::optional<Error>& error);
  void kernel_ended(Slot& slot, const event::OperationEnded& ended);
  void finish_reading(const Transfer& transfer, Flow& flow);
  void await_confirmation(const Transfer& transfer, Flow& flow, std::uint64_t checksum);
  void free_slot(Slot& slot);

  Ground* ground_;
  std::map<TransferId, Transfer> transfers_;
  std::map<LinkId, Link> links_;
  std::map<std::string, LinkId> by_address_;
  LinkId last_link_ = 0;
  std::array<Slot, kSlots> slots_;
  Rota rota_;
  Rota kernels_;  ///< A flow for its checksum; with no link, a transfer's direct copy.
};

}  // namespace kvferry::detail
