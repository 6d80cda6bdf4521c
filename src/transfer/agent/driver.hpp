#pragma once

#include <cstdint>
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
#include "transfer/agent/transport.hpp"
#include "transfer/protocol/protocol.hpp"
#include "transport/ipc/exporter.hpp"

namespace kvferry::detail {

/// The event loop of an agent's thread. The driver turns the mailbox, the transport and the
/// executor into events for the Protocol, and performs the resulting actions. All decisions are the
/// Protocol's.
class Driver final : Transport::Listener {
 public:
  Driver(const AgentOptions& options, const OwnAddresses& own, Mailbox& mailbox, Monitor& monitor);

  [[nodiscard]] const Address& address() const { return transport_->address(); }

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
  void perform(action::OpenLane& open) { transport_->choose_lane(open.route); }
  void perform(action::RunPlan& run);
  void perform(action::ComputeChecksum& sum);
  void perform(action::SendChunk& send);
  void perform(action::ReadChunk& read);
  void perform(action::ReleaseChunk& release);
  void perform(action::WakeWaiter& wake) { to_wake_.push_back(wake.id); }
  void perform(action::Finish& finish);
  void perform(action::ReportLoss& loss) { monitor_->record(loss); }
  Payload payload(const ArenaRegion& region);
  std::byte* linear_bytes(const action::RunPlan& run);

  void on_accept(LinkId link, const std::string& peer) override;
  void on_refusal(const std::string& peer, const std::string& reason) override;
  void on_loss(LinkId link, const Error& cause) override;
  void on_message(LinkId link, std::string_view message) override;
  void on_lane(const Route& route, LaneChoice choice) override;
  void on_chunk(Transport::Announcement& announcement) override;
  void on_complete(std::uint64_t operation, const std::string& failure) override;

  Mailbox* mailbox_;
  Monitor* monitor_;
  // Members are destroyed in reverse. Kernels use both the arenas and the transport's mappings, and
  // the transport uses the arenas.
  ContextPool contexts_;
  Arenas arenas_;
  std::optional<Transport> transport_;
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
