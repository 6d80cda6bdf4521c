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
  Event event;
  /// The point in the caller's stream. The agent polls it: waiting for it on the GPU would make a
  /// cancel wait for that stream.
  StreamEvent stream_event{};
};

/// Carries commands from callers to the agent's thread, and refuses at once what cannot work.
/// Callers never wait for that thread. Handles may outlive it.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  Handle start(event::Send send, Stream stream);
  Handle start(event::Receive receive, Stream stream);
  /// Posts an event that has no handle.
  void notify(Event event);
  /// Refuses new transfers, and tells whether the open ones have ended by the deadline.
  bool drain(Time deadline);
  /// Close is the last command; later calls are refused.
  void close();
  [[nodiscard]] std::size_t open_transfers();

  /// For the agent's thread. `commands` must be empty.
  void take(std::vector<Command>& commands);
  void rouse(TransferId id);
  /// Completes the transfer's handle.
  void finish(action::Finish finish);
  /// The same for all that are open.
  void fail_all(const Error& error);
  Doorbell& doorbell() { return doorbell_; }

 private:
  struct Open {
    std::shared_ptr<HandleState> state;
    const std::string* received_key = nullptr;
    SpanPtr unready{};     ///< For a send that takes `ready`,
    Readiness declared{};  ///< and what those calls have said.
  };

  Open& open();
  void ready(TransferId id, Device device, const ReadyOptions& options);
  void cancel(TransferId id, ErrorCode cause);
  void post(Command command);
  void require_room(std::size_t open, const char* kind) const;

  std::mutex mutex_;
  std::condition_variable emptied_;
  std::vector<Command> commands_;
  bool draining_ = false;
  bool closed_ = false;
  TransferId last_id_ = 0;
  std::unordered_map<TransferId, Open> open_;
  RecentKeys<bool> sent_;
  std::unordered_set<std::string> receiving_;
  Doorbell doorbell_;
};

}  // namespace kvferry::detail
