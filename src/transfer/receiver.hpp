#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transfer/ground.hpp"
#include "transfer/peer_caches.hpp"
#include "transfer/routes.hpp"

namespace kvferry::detail {

/// The half of the protocol that fills spans over outbound links. A handler of a message or a
/// chunk throws if the peer broke the protocol.
class Receiver {
 public:
  explicit Receiver(Ground& ground) : ground_(&ground) {}

  void start(event::Receive receive);
  void decline(const event::Decline& decline);
  void stream_reached(TransferId id);
  void cancel(TransferId id, const Error& cause);
  void close(const Error& cause);

  void hear(LinkId link, Message message);
  void route_found(event::RouteFound route);
  /// Returns whether it reads the chunk.
  bool chunk_announced(const event::ChunkAnnounced& chunk);
  /// Fails what the link carried. Closing it is up to the caller.
  void drop(LinkId link, const Error& error);
  void operation_ended(std::uint32_t slot, const std::optional<Error>& error);

  /// Grants what regions there is room for, and starts direct copies.
  void pump();
  /// Returns whether it needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const;

 private:
  /// A receive's dealings with one source.
  struct Flow {
    enum class Stage : std::uint8_t { asked, offered, moving, confirming, ended };

    LinkId link = 0;
    std::string address;
    Stage stage = Stage::asked;
    Time heard;
    std::optional<message::Offer> offer;  ///< Until its route is known.
    std::optional<Source> source;
    std::optional<Staging> staging;
    std::uint64_t bytes = 0;
    std::uint64_t granted = 0;
    std::uint64_t announced = 0;
    std::uint64_t landed = 0;

    [[nodiscard]] bool waits_for_peer() const {
      return stage == Stage::asked || stage == Stage::confirming ||
             (stage == Stage::moving && granted > announced && announced == landed);
    }
  };

  struct Transfer {
    event::Receive receive;
    std::vector<Flow> flows;
    Time patience = kNever;  ///< After this, offers that are not needed are not waited for.
    bool planned = false;
    std::shared_ptr<const Plan> direct;
    std::uint32_t writers = 0;  ///< While a kernel runs, the blocks cannot go back.
    std::optional<Error> error;
    Tally tally;
  };

  struct Link {
    std::string address;
    LinkWatch watch;
    PeerCaches caches;
    Time heard;
    Turns turns;  ///< Its flows that want regions.
    bool has_turn = false;
  };

  struct Slot {
    enum class Stage : std::uint8_t { free, granted, reading, scattering, copying };
    Stage stage = Stage::free;
    FlowId flow;
    std::uint64_t index = 0;
    Region region;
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
  void on(LinkId id, Link& link, message::Confirm& confirm);
  void on(LinkId id, Link& link, message::Abort& abort);
  void on(LinkId id, Link& link, message::Beat& beat);

  LinkId link_to(const std::string& address);
  Found find(FlowId id);
  void open_offer(Transfer& transfer, Flow& flow);
  void try_to_plan(Transfer& transfer);
  void follow(Transfer& transfer, Flow& flow, Routes::Route route);
  void begin_moving(Transfer& transfer);
  void queue(LinkId id);
  [[nodiscard]] bool has_its_share(LinkId id) const;
  bool grant(FlowId id, Found found);
  void start_direct();
  void landed(std::uint32_t index, const std::optional<Error>& error);
  void written(Slot& slot, const std::optional<Error>& error);
  void await_confirmation(const Transfer& transfer, Flow& flow);
  void free_slot(Slot& slot);
  void fail(Transfer& transfer, const Flow* culprit, const Error& error);
  void settle(Transfer& transfer);
  [[nodiscard]] std::optional<Error> check_link(LinkId id) const;
  void tick_transfer(Transfer& transfer, std::map<LinkId, message::Beat>& beats);

  Ground* ground_;
  std::map<TransferId, Transfer> transfers_;
  std::map<LinkId, Link> links_;
  std::map<std::string, LinkId> by_address_;
  LinkId last_link_ = 0;
  std::array<Slot, kChunkSlots + kDirectSlots> slots_;  ///< Those for chunks come first.
  Turns turns_;                                         ///< Links, with no transfer named.
  Turns direct_turns_;
};

}  // namespace kvferry::detail
