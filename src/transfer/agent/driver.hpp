#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "copy/executor.hpp"
#include "staging/arena.hpp"
#include "transfer/agent/mailbox.hpp"
#include "transfer/agent/mapper.hpp"
#include "transfer/agent/monitor.hpp"
#include "transfer/agent/stream_gates.hpp"
#include "transfer/protocol/protocol.hpp"
#include "transport/ipc/exporter.hpp"
#include "transport/transport.hpp"

namespace kvferry::detail {

/// The event loop of an agent's thread. The driver turns the mailbox, the transport and the
/// executor into events for the Protocol, and performs the resulting actions. All decisions are the
/// Protocol's.
class Driver final : Transport::Listener {
 public:
  Driver(const ProtocolOptions& options, std::unique_ptr<Transport> transport, Mailbox& mailbox,
         Monitor& monitor);

  /// Returns after the mailbox's Close, once all work has drained.
  void run() noexcept;

 private:
  struct OpenTransfer {
    Role role = Role::sender;
    Trace trace;
  };

  void loop();
  bool step();
  void wait_for_work(Time last_activity);
  void stop_after_failure(const Error& error);
  void run_command(Command command);
  void begin(event::Send send, StreamEvent stream_event);
  void begin(event::Receive receive, StreamEvent stream_event);
  bool poll_work();
  void notify_callers();

  void dispatch(ProtocolEvent event);
  void perform(action::Connect& connect);
  void perform(action::Disconnect& disconnect);
  void perform(action::SendMessage& send);
  void perform(action::MapCache& request);
  void perform(action::RunPlan& run);
  void perform(action::ComputeChecksum& sum);
  void perform(action::SendChunk& send);
  void perform(action::ReadChunk& read);
  void perform(action::DropChunk& drop);
  void perform(action::WakeWaiter& wake) { to_wake_.push_back(wake.id); }
  void perform(action::Finish& finish);
  void perform(action::ReportLoss& loss) { monitor_->record(loss); }
  Transport::Payload payload(const ArenaRegion& region, std::uint64_t bytes);

  void on_accept(LinkId link, std::string_view peer) override;
  void on_loss(LinkId link, std::string_view reason) override;
  void on_message(LinkId link, std::string_view message) override;
  void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes,
                Transport::Announcement chunk) override;
  void on_complete(std::uint64_t operation, std::string_view failure) override;

  Mailbox* mailbox_;
  Monitor* monitor_;
  // Members are destroyed in reverse: work must stop before its memory is freed, and arenas must be
  // unregistered before the transport is destroyed.
  ContextPool contexts_;
  std::unique_ptr<Transport> transport_;
  std::map<Memory, Arena> arenas_;
  bool direct_allowed_;
  Exporter exporter_;
  Mapper mapper_;
  Protocol protocol_;
  std::optional<Executor> executor_;

  std::unordered_map<TransferId, OpenTransfer> open_;
  StreamGates gates_;
  std::vector<Trace> chunk_traces_;  ///< Indexed by `to_tag` of the operation.
  std::vector<TransferId> to_wake_;
  std::vector<action::Finish> to_finish_;
  std::optional<Time> closed_at_;

  // Scratch buffers, kept to avoid allocations.
  std::vector<Command> commands_;
  std::vector<ProtocolEvent> due_;
  std::vector<ProtocolEvent> pending_events_;
  std::vector<Executor::Result> results_;
  std::string encoded_;
};

}  // namespace kvferry::detail
