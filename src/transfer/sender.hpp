#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transfer/ground.hpp"
#include "transfer/recent_keys.hpp"

namespace kvferry::detail {

/// The half of the protocol that serves offers on inbound links. A handler of a message throws if
/// the peer broke the protocol.
class Sender {
 public:
  explicit Sender(Ground& ground) : ground_(&ground) {}

  void start(event::Send send);
  void stream_reached(TransferId id);
  void cancel(TransferId id, const Error& cause);
  void close(const Error& cause);

  void accept(LinkId link, std::string peer);
  void hear(LinkId link, Message message);
  /// Fails what the link carried. Closing it is up to the caller.
  void drop(LinkId link, const Error& error);
  void operation_ended(std::uint32_t slot, const std::optional<Error>& error);

  /// Starts what gathers there is room for.
  void pump();
  /// Returns whether it needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const;

 private:
  /// All that is known of one key. Receivers may come, and even finish, before its send.
  struct Entry {
    std::string key;
    std::optional<event::Send> send;
    Time expires;
    int receivers = 0;  ///< 0 until the first one says.
    int finished = 0;
    std::vector<FlowId> readers;
    std::uint32_t gathers = 0;  ///< While one runs, the blocks cannot go back.
    bool ending = false;
    std::optional<Error> error;
    Tally tally;
  };

  struct Reader {
    Entry* entry = nullptr;
    bool offered = false;
    bool has_turn = false;
    Time heard;
    std::shared_ptr<const Plan> plan;
    Memory memory;
    std::uint64_t bytes = 0;
    std::uint64_t chunk_bytes = 0;
    std::uint64_t granted = 0;
    std::uint64_t started = 0;
    std::uint64_t held_bytes = 0;
    std::uint32_t operations = 0;

    [[nodiscard]] bool waits_for_peer() const {
      return offered && started >= granted && operations == 0;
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
    enum class Stage : std::uint8_t { free, gathering, gathered, sending };
    Stage stage = Stage::free;
    FlowId flow;
    std::uint64_t index = 0;
    Region region;
    Entry* entry = nullptr;  ///< While gathering.
  };

  void on(LinkId id, Link& link, const message::Hello& hello);
  void on(LinkId id, Link& link, const message::Ask& ask);
  void on(LinkId id, Link& link, const message::Decline& decline);
  void on(LinkId id, Link& link, const message::Pull& pull);
  void on(LinkId id, Link& link, const message::Grant& grant);
  void on(LinkId id, Link& link, const message::Done& done);
  void on(LinkId id, Link& link, const message::Pass& pass);
  void on(LinkId id, Link& link, const message::Abort& abort);
  void on(LinkId id, Link& link, const message::Beat& beat);

  Reader* find(FlowId flow);
  Entry& entry_of(const std::string& key);
  Entry& admit(const std::string& key, int receivers);
  void offer_to_waiting(Entry& entry);
  void offer(FlowId flow);
  void abort(FlowId flow, const Error& error);
  void release(FlowId flow, const std::optional<Error>& error);
  void settle(Entry& entry);
  void end(Entry& entry, const Error& cause);
  void forget(FlowId flow);
  bool gather(FlowId flow, Reader& reader);
  void gather_ahead(FlowId flow);
  void transmit(Slot& slot);
  [[nodiscard]] OperationId operation_of(const Slot& slot) const;
  void gathered(Slot& slot, const std::optional<Error>& error);
  void free_slot(Slot& slot);
  bool tick_link(LinkId id);

  Ground* ground_;
  std::unordered_map<std::string, Entry> entries_;
  std::map<TransferId, Entry*> sends_;
  RecentKeys<Error> ended_;  ///< What to tell a receiver that comes too late.
  std::map<LinkId, Link> links_;
  std::array<Slot, kChunkSlots> slots_;
  Turns turns_;
  std::optional<FlowId> last_served_;
};

}  // namespace kvferry::detail
