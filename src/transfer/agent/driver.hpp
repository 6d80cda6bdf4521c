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
#include "transfer/agent/gates.hpp"
#include "transfer/agent/mailbox.hpp"
#include "transfer/agent/mapper.hpp"
#include "transfer/agent/monitor.hpp"
#include "transfer/protocol/protocol.hpp"
#include "transport/ipc/exporter.hpp"
#include "transport/transport.hpp"

namespace kvferry::detail {

/// The body of an agent's thread: it feeds the protocol events and does its actions, and decides
/// nothing itself.
class Driver final : Transport::Listener {
 public:
  Driver(const ProtocolOptions& options, std::unique_ptr<Transport> transport, Mailbox& mailbox,
         Monitor& monitor);

  /// Returns after the mailbox's Close, once all work has drained.
  void run() noexcept;

 private:
  struct Open {
    Role role = Role::sender;
    Trace trace;
  };

  void loop();
  bool step();
  void rest(Time last_activity);
  void abandon(const Error& error);
  void obey(Command command);
  void begin(event::Send send, StreamEvent stream_event);
  void begin(event::Receive receive, StreamEvent stream_event);
  bool poll_work();
  void tell_callers();

  void dispatch(Event event);
  void perform(action::Connect& connect);
  void perform(action::Disconnect& disconnect);
  void perform(action::Say& say);
  void perform(action::FindRoute& find);
  void perform(action::RunPlan& run);
  void perform(action::SumCells& sum);
  void perform(action::SendChunk& send);
  void perform(action::ReadChunk& read);
  void perform(action::DropChunk& drop);
  void perform(action::Rouse& rouse) { to_rouse_.push_back(rouse.id); }
  void perform(action::Finish& finish);
  void perform(action::ReportLoss& loss) { monitor_->record(loss); }
  Transport::Payload payload(const Region& region, std::uint64_t bytes);

  void on_accept(LinkId link, std::string_view peer) override;
  void on_loss(LinkId link, std::string_view reason) override;
  void on_message(LinkId link, std::string_view message) override;
  void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes,
                Transport::Announcement chunk) override;
  void on_complete(std::uint64_t operation, std::string_view failure) override;

  Mailbox* mailbox_;
  Monitor* monitor_;
  // In this order, so that work stops before its memory goes, and arenas go before the transport.
  ContextPool contexts_;
  std::unique_ptr<Transport> transport_;
  std::map<Memory, Arena> arenas_;
  bool maps_;
  Exporter exporter_;
  Mapper mapper_;
  Protocol protocol_;
  std::optional<Executor> executor_;

  std::unordered_map<TransferId, Open> open_;
  Gates gates_;
  std::vector<Trace> wire_traces_;  ///< By operation.
  std::vector<TransferId> to_rouse_;
  std::vector<action::Finish> to_finish_;
  std::optional<Time> closed_at_;

  // Kept only for their capacity.
  std::vector<Command> commands_;
  std::vector<Event> due_;
  std::vector<Event> answers_;
  std::vector<Executor::Result> results_;
  std::string encoded_;
};

}  // namespace kvferry::detail
