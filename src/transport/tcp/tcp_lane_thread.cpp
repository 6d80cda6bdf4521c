#include "transport/tcp/tcp_lane_thread.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/os/thread.hpp"

namespace kvferry::detail {
namespace {

// Large enough to outweigh a system call, and small enough to stay in a core's own cache.
constexpr std::size_t kBatchBytes = 256U << 10U;
constexpr std::size_t kDiscardBytes = 16U << 10U;
constexpr const char* kClosed = "its link was closed";

/// Returns whether there was progress.
bool send_batch(TlsStream& stream, TcpLaneThread::Slice& slice) {
  if (stream.unsent_bytes() == 0) {
    const std::size_t bytes = std::min<std::uint64_t>(slice.bytes, kBatchBytes);
    stream.write({slice.data, bytes});
    slice.data += bytes;
    slice.bytes -= bytes;
  }
  const std::size_t before = stream.unsent_bytes();
  stream.flush();
  return stream.unsent_bytes() < before;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): without memory, the agent could not go on anyway.
ChunkCompletion::~ChunkCompletion() {
  if (done_)
    loop_->post([done = std::move(done_), failure = std::move(failure_)] { done(failure); });
}

void ChunkCompletion::fail(const std::string& failure) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = failure;
}

TcpLaneThread::TcpLaneThread() : epoll_(epoll_create1(EPOLL_CLOEXEC)), discarded_(kDiscardBytes) {
  require_system(epoll_.valid(), "open an epoll descriptor");
  thread_ = start_thread("kvferry-tcp", [this] { run(); });
}

TcpLaneThread::~TcpLaneThread() { post({.kind = Command::Kind::stop}); }

void TcpLaneThread::add(std::uint64_t id, std::unique_ptr<TlsStream> stream, bool sends) {
  if (!sends) stream->enlarge_input_buffer(kBatchBytes);
  post({.kind = sends ? Command::Kind::add_sending : Command::Kind::add_receiving,
        .id = id,
        .stream = std::move(stream)});
}

void TcpLaneThread::queue(std::uint64_t id, Slice slice) {
  post({.kind = Command::Kind::queue, .id = id, .slice = std::move(slice)});
}

void TcpLaneThread::remove(std::uint64_t id) { post({.kind = Command::Kind::remove, .id = id}); }

void TcpLaneThread::post(Command command) {
  {
    const std::scoped_lock lock(mutex_);
    commands_.push_back(std::move(command));
  }
  doorbell_.ring();
}

void TcpLaneThread::run() {
  while (run_commands()) {
    bool progress = false;
    for (auto entry = queued_.begin(); entry != queued_.end();) {
      auto& [id, slices] = *entry;
      try {
        progress |= move_batch(streams_.at(id), slices);
      } catch (const std::exception& error) {
        // A failed read ends its link, which then closes the stream. Closing it here could let the
        // sender's "broken pipe" arrive first, and hide the cause. A discard reports to no one.
        const bool discards = slices.front().data == nullptr;
        fail_stream(id, error.what());
        if (discards) streams_.at(id).tls.reset();
      }
      entry = slices.empty() ? queued_.erase(entry) : std::next(entry);
    }
    if (progress) continue;
    // The sockets are watched for edges. Each was tried after the events were last taken, so one
    // that has become ready since then ends the sleep.
    doorbell_.sleep(queued_.empty() ? -1 : epoll_.get(), kNever);
    std::array<epoll_event, 64> events{};
    epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  }
  for (const auto& [id, stream] : streams_) fail_stream(id, kClosed);
}

/// Returns false once the thread must stop.
bool TcpLaneThread::run_commands() {
  if (!doorbell_.consume_ring()) return true;
  std::vector<Command> commands;
  {
    const std::scoped_lock lock(mutex_);
    std::swap(commands, commands_);
  }
  for (Command& command : commands) {
    if (command.kind == Command::Kind::stop) return false;
    run_command(command);
  }
  return true;
}

void TcpLaneThread::run_command(Command& command) {
  const std::uint64_t id = command.id;
  if (command.kind == Command::Kind::remove) {
    fail_stream(id, kClosed);
    streams_.erase(id);
    queued_.erase(id);
  } else if (command.kind != Command::Kind::queue) {
    const bool sends = command.kind == Command::Kind::add_sending;
    const int socket = command.stream->socket().descriptor();
    streams_[id] = {.tls = std::move(command.stream), .sends = sends};
    epoll_event event{.events = EPOLLET | (sends ? EPOLLOUT : EPOLLIN), .data = {}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0)
      fail_stream(id, "its socket cannot be watched: " + std::generic_category().message(errno));
  } else if (const OpenStream& stream = streams_.at(id); stream.failure) {
    command.slice.completion->fail(*stream.failure);
  } else {
    queued_[id].push_back(std::move(command.slice));
  }
}

/// Returns whether there was progress.
bool TcpLaneThread::move_batch(OpenStream& stream, std::deque<Slice>& slices) {
  Slice& slice = slices.front();
  const bool progress =
      stream.sends ? send_batch(*stream.tls, slice) : receive_batch(*stream.tls, slice);
  if (slice.bytes == 0 && (!stream.sends || stream.tls->unsent_bytes() == 0)) slices.pop_front();
  return progress;
}

bool TcpLaneThread::receive_batch(TlsStream& stream, Slice& slice) {
  std::size_t received = 0;
  while (slice.bytes > 0 && received < kBatchBytes) {
    const std::size_t count =
        slice.data == nullptr
            ? stream.read({discarded_.data(), std::min<std::uint64_t>(slice.bytes, kDiscardBytes)})
            : stream.read({slice.data, slice.bytes});
    if (count == 0) break;
    if (slice.data != nullptr) slice.data += count;
    slice.bytes -= count;
    received += count;
  }
  return received > 0;
}

/// Stops using the stream, and fails its slices. Leaves an empty entry in `queued_`, if there is
/// one.
void TcpLaneThread::fail_stream(std::uint64_t id, const std::string& failure) {
  OpenStream& stream = streams_.at(id);
  if (stream.failure) return;
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, stream.tls->socket().descriptor(), nullptr);
  stream.failure = failure;
  const auto queued = queued_.find(id);
  if (queued == queued_.end()) return;
  for (const Slice& slice : queued->second) slice.completion->fail(failure);
  queued->second.clear();
}

}  // namespace kvferry::detail
