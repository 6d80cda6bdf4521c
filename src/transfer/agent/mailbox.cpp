#include "transfer/agent/mailbox.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace kvferry::detail {
namespace {

constexpr const char* kOperationName = "a transfer";

void validate_meta(const std::string& meta) {
  require_within(std::ssize(meta), 0, kMaxMetaBytes, "the length of meta");
}

/// Validates a call of `Handle::ready`, and returns what the call adds to `declared`.
Readiness to_readiness(const ReadyOptions& options, const SpanData& span,
                       const Readiness& declared) {
  const Range tokens = options.tokens.value_or(Range{.start = 0, .stop = kMaxTokens});
  require(0 <= tokens.start && tokens.start <= tokens.stop && tokens.stop <= kMaxTokens,
          "tokens is ", tokens, "; expected an ascending range within 0 to ", kMaxTokens);
  std::vector<int> layers = options.layers.value_or(std::vector<int>{});
  std::ranges::sort(layers);
  layers.erase(std::ranges::unique(layers).begin(), layers.end());
  Readiness more{.everywhere = options.layers ? Readiness::kNothing : tokens.stop};
  for (const int layer : layers) more.marks.push_back({.layer = layer, .stop = tokens.stop});
  validate(more);

  if (tokens.start <= std::max(span.tokens.start, declared.everywhere)) return more;
  for (const PlaneSelection& plane : span.planes) {
    for (const int layer : plane.layers) {
      const std::int64_t reached = std::max(span.tokens.start, declared.at(layer));
      require(tokens.start <= reached || more.at(layer) == Readiness::kNothing, "tokens is ",
              tokens, ", but layer ", layer, " is ready only up to ", reached);
    }
  }
  return more;
}

}  // namespace

Handle Mailbox::start(event::Send send, Stream stream) {
  validate_meta(send.meta);
  const Device device = send.span->cache->device;
  StreamEvent stream_event(device, stream, kOperationName);
  const std::scoped_lock lock(mutex_);
  require_accepting(open_.size() - receiving_.size(), "sends");
  require(sent_.insert(send.key, true), "key '", send.key,
          "' was sent before; keys are single-use");
  OpenTransfer& opened = open();
  send.id = last_id_;
  if (!send.ready) {
    opened.incremental_span = send.span;
    opened.state->on_ready([mailbox = weak_from_this(), id = send.id, device](const auto& options) {
      if (const auto alive = mailbox.lock()) alive->ready(id, device, options);
    });
  }
  post({.event = std::move(send), .stream_event = std::move(stream_event)});
  return Handle(opened.state);
}

Handle Mailbox::start(event::Receive receive, Stream stream) {
  StreamEvent stream_event(receive.span->cache->device, stream, kOperationName);
  const std::scoped_lock lock(mutex_);
  require_accepting(receiving_.size(), "receives");
  const auto [key, fresh] = receiving_.insert(receive.key);
  require(fresh, "key '", receive.key, "' is being received already; keys are single-use");
  OpenTransfer& opened = open();
  opened.received_key = &*key;
  receive.id = last_id_;
  post({.event = std::move(receive), .stream_event = std::move(stream_event)});
  return Handle(opened.state);
}

Mailbox::OpenTransfer& Mailbox::open() {
  const TransferId id = ++last_id_;
  return open_[id] = {.state = std::make_shared<HandleState>(
                          [mailbox = weak_from_this(), id](ErrorCode cause) {
                            if (const auto alive = mailbox.lock()) alive->cancel(id, cause);
                          })};
}

void Mailbox::ready(TransferId id, Device device, const ReadyOptions& options) {
  validate_meta(options.meta);
  StreamEvent stream_event(device, options.stream, kOperationName);
  const std::scoped_lock lock(mutex_);
  const auto found = open_.find(id);
  if (found == open_.end() || closed_) return;
  Readiness more = to_readiness(options, *found->second.incremental_span, found->second.declared);
  found->second.declared.merge(more);
  post({.event = event::Ready{.id = id, .more = std::move(more), .meta = options.meta},
        .stream_event = std::move(stream_event)});
}

void Mailbox::notify(ProtocolEvent event) {
  const std::scoped_lock lock(mutex_);
  require(!closed_, "the agent is closed");
  post({.event = std::move(event)});
}

void Mailbox::cancel(TransferId id, ErrorCode cause) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  const char* reason = cause == ErrorCode::timeout ? "the wait expired" : "it was cancelled";
  post({.event = event::Cancel{.id = id, .cause = {cause, reason}}});
}

bool Mailbox::drain(Time deadline) {
  std::unique_lock lock(mutex_);
  draining_ = true;
  return emptied_.wait_until(lock, deadline, [this] { return open_.empty(); });
}

void Mailbox::close() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(closed_, true)) post({.event = event::Close{}});
}

std::size_t Mailbox::open_transfers() {
  const std::scoped_lock lock(mutex_);
  return open_.size();
}

void Mailbox::take(std::vector<Command>& commands) {
  const std::scoped_lock lock(mutex_);
  std::swap(commands, commands_);
}

void Mailbox::wake_waiter(TransferId id) {
  const std::scoped_lock lock(mutex_);
  open_.at(id).state->wake_waiters();
}

// The handle and the mailbox change under one lock, so that a thread that sees one change sees
// both.
void Mailbox::finish(action::Finish finish) {
  OpenTransfer ended;  // Outlives the lock, since it may hold the last reference to a cache.
  const std::scoped_lock lock(mutex_);
  ended = std::move(open_.extract(finish.id).mapped());
  if (ended.received_key != nullptr) receiving_.erase(receiving_.find(*ended.received_key));
  ended.state->finish(std::move(finish.stats), std::move(finish.error), std::move(finish.meta));
  if (open_.empty()) emptied_.notify_all();
}

void Mailbox::fail_all(const Error& error) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, opened] : open_) opened.state->finish({}, error);
  open_.clear();
  receiving_.clear();
  emptied_.notify_all();
}

void Mailbox::post(Command command) {
  commands_.push_back(std::move(command));
  doorbell_.ring();
}

void Mailbox::require_accepting(std::size_t open, const char* kind) const {
  require(!closed_, "the agent is closed");
  require(!draining_, "the agent is draining, and takes no new transfers");
  require(open < kMaxOpenTransfers, "the agent has ", open, ' ', kind, " open, which is the limit");
}

}  // namespace kvferry::detail
