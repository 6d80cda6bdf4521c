#pragma once

#include <string>

#include "transfer/protocol/sender/chunk_sender.hpp"
#include "transfer/protocol/sender/inbound_links.hpp"
#include "transfer/protocol/sender/send_confirmer.hpp"
#include "transfer/protocol/sender/send_finisher.hpp"
#include "transfer/protocol/sender/send_table.hpp"

namespace kvferry::detail {

/// The half of the protocol that serves sends on inbound links. Sender greets peers, makes offers
/// and runs the timers. It passes everything else to its components, each of which uses only
/// those that are declared before it.
class Sender {
 public:
  explicit Sender(ProtocolState& state) : state_(&state) {}
  ~Sender() = default;
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;
  Sender(Sender&&) = delete;
  Sender& operator=(Sender&&) = delete;

  void start(event::Send send);
  void make_ready(event::Ready ready);
  void cancel(TransferId id, const Error& cause);
  void recall(const std::string& key);
  void close(const Error& cause);

  void accept(LinkId id, std::string peer);
  /// Throws if the peer broke the protocol.
  void on_message(LinkId id, const Message& message);
  /// Fails the link's flows and forgets the link. Disconnecting is left to the caller.
  void fail_link(LinkId id, const Error& error, bool orderly = false);
  void operation_ended(const event::OperationEnded& ended);

  /// Starts the checksums and gathers that there is room for.
  void start_queued_work();
  /// Runs the timers. Returns whether a link needs further ticks.
  bool tick();
  [[nodiscard]] bool idle() const { return table_.empty() && chunks_.idle() && confirmer_.idle(); }

 private:
  void on(LinkId id, const message::Hello& hello);
  void on(LinkId id, const message::Ask& ask);
  void on(LinkId id, const message::Decline& decline) { table_.decline(id, decline); }
  void on(LinkId /*id*/, const message::Renew& renew) { table_.renew(renew.key); }
  void on(LinkId id, const message::Pull& pull) { chunks_.on_pull(id, pull); }
  void on(LinkId id, const message::Grant& grant) { chunks_.on_grant(id, grant); }
  void on(LinkId id, const message::Done& done) { confirmer_.on_done(id, done); }
  void on(LinkId id, const message::Pass& pass);
  void on(LinkId id, const message::Abort& abort);
  void on(LinkId id, const message::Beat& beat);

  void offer(FlowId id);
  void expire(SendEntry& entry);
  bool tick_link(LinkId id);

  ProtocolState* state_;
  SendTable table_{*state_};
  InboundLinks links_;
  ChunkSender chunks_{*state_, links_};
  SendFinisher finisher_{*state_, table_, links_, chunks_};
  SendConfirmer confirmer_{*state_, table_, links_, finisher_};
};

}  // namespace kvferry::detail
