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
  explicit Sender(Ground& ground) : ground_(&ground) {}

  void start(event::Send send);
  void make_ready(event::Ready ready);
  void cancel(TransferId id, const Error& cause);
  void recall(const std::string& key);
  void close(const Error& cause);

  void accept(LinkId link, std::string peer);
  void hear(LinkId link, Message message);
  /// Fails what the link carried. Closing it is up to the caller.
  void drop(LinkId link, const Error& error, bool orderly = false);
  void operation_ended(const event::OperationEnded& ended);

  /// Starts what gathers and checksums there is room for.
  void pump();
  /// Returns whether it needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const;

 private:
  /// The receivers of one key so far.
  struct Roll {
    int receivers = 0;  ///< 0 until the first one says.
    int finished = 0;
    std::vector<LinkId> links;  ///< Each counts once.
    std::optional<Error> error;
  };

  /// A key that is on offer, or that receivers wait for.
  struct Entry {
    std::string key;
    std::optional<event::Send> send;
    Readiness ready;
    bool whole = false;  ///< All of it is ready.
    Time expires;
    Time latest_expiry;  ///< No renewal reaches past it.
    bool renewed = false;
    Roll roll;
    std::vector<FlowId> readers;
    std::uint32_t kernels = 0;  ///< While one runs, the blocks cannot go back.
    bool ending = false;
    Tally tally;
  };

  struct Reader {
    Entry* entry = nullptr;
    bool has_turn = false;
    Time heard;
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

  struct Link {
    std::string peer;
    LinkWatch watch;
    TransferId last_asked = 0;
    std::map<TransferId, Reader> readers;
    std::map<std::uint64_t, std::weak_ptr<const CacheData>> described;
  };

  struct Slot {
    enum class Stage : std::uint8_t { free, gathering, gathered, sending, summing };
    Stage stage = Stage::free;
    FlowId flow;
    std::uint64_t index = 0;
    Region region{};
    bool granted = false;
    Entry* entry = nullptr;  ///< While a kernel runs.
  };

  void on(LinkId id, Link& link, const message::Hello& hello);
  void on(LinkId id, Link& link, const message::Ask& ask);
  void on(LinkId id, Link& link, const message::Decline& decline);
  void on(LinkId id, Link& link, const message::Renew& renew);
  void on(LinkId id, Link& link, const message::Pull& pull);
  void on(LinkId id, Link& link, const message::Grant& grant);
  void on(LinkId id, Link& link, const message::Done& done);
  void on(LinkId id, Link& link, const message::Pass& pass);
  void on(LinkId id, Link& link, const message::Abort& abort);
  void on(LinkId id, Link& link, const message::Beat& beat);

  Reader* find(FlowId flow);
  Entry& entry_of(const std::string& key);
  Entry& admit(LinkId link, const std::string& key, int receivers);
  void offer(FlowId flow);
  void confirm(FlowId flow, std::uint64_t direct_bytes);
  void abort(FlowId flow, const Error& error);
  void release(FlowId flow, const std::optional<Error>& error);
  void settle(Entry& entry);
  void end(Entry& entry, const Error& cause);
  void forget(FlowId flow);
  void expire(Entry& entry);
  bool tick_link(LinkId id);

  static std::uint64_t require_on_offer(const std::vector<Box>& boxes, const Entry& entry);
  Turn take_turn(FlowId flow);
  bool gather(FlowId flow, Reader& reader);
  void gather_ahead(FlowId from);
  void transmit(Slot& slot);
  void answer_done(FlowId flow);
  Turn start_sum(FlowId flow);
  [[nodiscard]] OperationId operation_of(const Slot& slot) const;
  void gathered(Slot& slot);
  void summed(Slot& slot, std::uint64_t checksum);
  void free_slot(Slot& slot);

  Ground* ground_;
  std::unordered_map<std::string, Entry> entries_;
  std::map<TransferId, Entry*> sends_;
  RecentKeys<Roll> unsent_;  ///< Receivers may come, and even finish, before the send.
  RecentKeys<Error> ended_;  ///< What to tell a receiver that comes too late.
  std::map<LinkId, Link> links_;
  std::array<Slot, kSlots> slots_;
  Rota rota_;
  Rota sums_;
  std::optional<FlowId> last_served_;
};

}  // namespace kvferry::detail
