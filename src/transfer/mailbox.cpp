#include "transfer/mailbox.hpp"

#include <utility>

namespace kvferry::detail {

Handle Mailbox::start(event::Send send, ContextPool::Lease marker) {
  const std::scoped_lock lock(mutex_);
  require_open();
  require(sent_.insert(send.key, true), "key '", send.key,
          "' was sent before; keys are single-use");
  return post_start(std::move(send), std::move(marker));
}

Handle Mailbox::start(event::Receive receive, ContextPool::Lease marker) {
  const std::scoped_lock lock(mutex_);
  require_open();
  require(receiving_.insert(receive.key).second, "key '", receive.key,
          "' is being received already; keys are single-use");
  return post_start(std::move(receive), std::move(marker));
}

template <typename Start>
Handle Mailbox::post_start(Start start, ContextPool::Lease marker) {
  start.id = ++last_id_;
  start.ready = marker == nullptr;
  auto outcome =
      std::make_shared<Outcome>([mailbox = weak_from_this(), id = start.id](ErrorCode cause) {
        if (const auto alive = mailbox.lock()) alive->cancel(id, cause);
      });
  post({.event = std::move(start), .outcome = outcome, .marker = std::move(marker)});
  return Handle(std::move(outcome));
}

void Mailbox::decline(event::Decline decline) {
  const std::scoped_lock lock(mutex_);
  require_open();
  post({.event = std::move(decline)});
}

void Mailbox::cancel(TransferId id, ErrorCode cause) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  const char* reason = cause == ErrorCode::timeout ? "the wait expired" : "it was cancelled";
  post({.event = event::Cancel{.id = id, .cause = {cause, reason}}});
}

void Mailbox::close() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(closed_, true)) post({.event = event::Close{}});
}

void Mailbox::take(std::vector<Command>& commands) {
  const std::scoped_lock lock(mutex_);
  std::swap(commands, commands_);
}

void Mailbox::receive_ended(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  receiving_.erase(key);
}

void Mailbox::post(Command command) {
  commands_.push_back(std::move(command));
  doorbell_.ring();
}

void Mailbox::require_open() const { require(!closed_, "the agent is closed"); }

}  // namespace kvferry::detail
