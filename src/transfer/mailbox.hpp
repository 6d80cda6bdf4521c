#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "runtime/context_pool.hpp"
#include "runtime/doorbell.hpp"
#include "runtime/outcome.hpp"
#include "transfer/events.hpp"
#include "transfer/recent_keys.hpp"

namespace kvferry::detail {

/// A caller's request to an agent's thread.
struct Command {
  Event event;
  std::shared_ptr<Outcome> outcome{};  ///< For a send or a receive.
  ContextPool::Lease marker{};         ///< Its event marks the point in the caller's stream.
};

/// Carries commands from callers to the agent's thread, and refuses at once what cannot work.
/// Callers never wait for that thread. Handles keep this alive, so they may outlive their agent.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  Handle start(event::Send send, ContextPool::Lease marker);
  Handle start(event::Receive receive, ContextPool::Lease marker);
  void decline(event::Decline decline);
  /// Close is the last command; later calls are refused.
  void close();

  /// For the agent's thread. `commands` must be empty.
  void take(std::vector<Command>& commands);
  void receive_ended(const std::string& key);
  Doorbell& doorbell() { return doorbell_; }

 private:
  template <typename Start>
  Handle post_start(Start start, ContextPool::Lease marker);
  void cancel(TransferId id, ErrorCode cause);
  void post(Command command);
  void require_open() const;

  std::mutex mutex_;
  std::vector<Command> commands_;
  bool closed_ = false;
  TransferId last_id_ = 0;
  RecentKeys<bool> sent_;
  std::unordered_set<std::string> receiving_;
  Doorbell doorbell_;
};

}  // namespace kvferry::detail
