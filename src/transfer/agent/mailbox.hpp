#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "runtime/handle_state.hpp"
#include "runtime/os/doorbell.hpp"
#include "runtime/stream_event.hpp"
#include "transfer/protocol/events.hpp"
#include "transfer/protocol/recent_keys.hpp"

namespace kvferry::detail {

/// A caller's request to an agent's thread.
struct Command {
  ProtocolEvent event;
  /// The point in the caller's stream that `event` waits for. The agent polls this point, because a
  /// wait on the GPU would make a cancel wait for the caller's stream too.
  StreamEvent stream_event{};
};

/// Carries commands from callers to the agent's thread, and owns the states of the open handles. A
/// command that cannot work throws at once, and callers never wait for the agent's thread. Handles
/// may outlive the mailbox.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  Handle start(event::Send send, Stream stream);
  Handle start(event::Receive receive, Stream stream);
  /// Posts an event that has no handle.
  void notify(ProtocolEvent event);
  /// Refuses new transfers, and returns whether the open ones have ended by the deadline.
  bool drain(Time deadline);
  /// Posts Close as the last command. Later calls are refused.
  void close();
  [[nodiscard]] std::size_t open_transfers();

  /// The methods from here on are for the agent's thread.
  ///
  /// Moves the posted commands into `commands`, which must be empty.
  void take(std::vector<Command>& commands);
  void wake_waiter(TransferId id);
  /// Completes the transfer's handle.
  void finish(action::Finish finish);
  /// Completes every open handle with `error`.
  void fail_all(const Error& error);
  Doorbell& doorbell() { return doorbell_; }

 private:
  struct OpenTransfer {
    std::shared_ptr<HandleState> state;
    const std::string* received_key = nullptr;
    SpanPtr incremental_span{};  ///< The span of a send that takes `Handle::ready`.
    Readiness declared{};        ///< All that `Handle::ready` has declared so far.
  };

  OpenTransfer& open();
  void ready(TransferId id, Device device, const ReadyOptions& options);
  void cancel(TransferId id, ErrorCode cause);
  void post(Command command);
  void require_accepting(std::size_t open, const char* kind) const;

  std::mutex mutex_;
  std::condition_variable emptied_;
  std::vector<Command> commands_;
  bool draining_ = false;
  bool closed_ = false;
  TransferId last_id_ = 0;
  std::unordered_map<TransferId, OpenTransfer> open_;
  RecentKeys<bool> sent_;
  std::unordered_set<std::string> receiving_;
  Doorbell doorbell_;
};

}  // namespace kvferry::detail
