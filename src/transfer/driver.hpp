#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "copy/executor.hpp"
#include "staging/arena.hpp"
#include "transfer/mailbox.hpp"
#include "transfer/protocol.hpp"
#include "transport/ucx_transport.hpp"

namespace kvferry::detail {

/// What an agent holds, written by its thread and read by any.
struct Gauges {
  std::atomic<std::uint64_t> arena_bytes{0};
  std::atomic<std::uint64_t> arena_bytes_in_use{0};
  std::atomic<std::uint64_t> connections{0};
};

/// The body of an agent's thread: it feeds the protocol events and does its actions, and decides
/// nothing itself.
class Driver final : UcxTransport::Listener {
 public:
  /// What it borrows from its agent.
  struct Shared {
    Mailbox* mailbox;
    ContextPool* contexts;
    Gauges* gauges;
  };

  Driver(const ProtocolOptions& options, const Address& listen, const UcxOptions& ucx,
         Shared shared);

  [[nodiscard]] const std::string& address() const { return transport_.address(); }

  /// Returns after the mailbox's Close, once all work has drained.
  void run() noexcept;

 private:
  struct Open {
    std::shared_ptr<Outcome> outcome;
    std::optional<std::string> received_key;
    Trace trace;
  };

  struct Exported {
    std::weak_ptr<const CacheData> cache;
    std::shared_ptr<const Export> exported;
  };

  void loop();
  bool step();
  void rest(Time last_activity);
  void abandon(const Error& error);
  void obey(Command command);
  bool poll_markers();
  bool poll_executor();
  std::shared_ptr<const Export> export_of(const CachePtr& cache);

  void dispatch(Event event);
  void perform(action::Connect& connect);
  void perform(action::Disconnect& disconnect);
  void perform(action::Say& say);
  void perform(action::FindRoute& find);
  void perform(action::RunPlan& run);
  void perform(action::SendChunk& send);
  void perform(action::ReadChunk& read);
  void perform(action::DropChunk& drop);
  void perform(action::Finish& finish);
  UcxTransport::Payload payload(const Region& region, std::uint64_t bytes);

  void on_accept(LinkId link, std::string_view peer) override;
  void on_loss(LinkId link, std::string_view reason) override;
  void on_message(LinkId link, std::string_view message) override;
  void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes,
                UcxTransport::Announcement chunk) override;
  void on_complete(std::uint64_t operation, std::string_view failure) override;

  Shared shared_;
  bool share_caches_;
  // In this order, so that work stops before its memory goes, and arenas go before UCX.
  UcxTransport transport_;
  std::map<Memory, Arena> arenas_;
  Protocol protocol_;
  std::optional<Executor> executor_;

  std::unordered_map<TransferId, Open> open_;
  std::map<TransferId, ContextPool::Lease> markers_;
  std::map<std::uint64_t, Exported> exports_;
  std::vector<Trace> wire_traces_;  ///< By operation.
  std::optional<Time> closed_at_;

  // Kept only for their capacity.
  std::vector<Command> commands_;
  std::vector<Event> answers_;
  std::vector<Executor::Result> results_;
  std::string encoded_;
};

}  // namespace kvferry::detail
