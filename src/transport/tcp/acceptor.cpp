#include "transport/tcp/acceptor.hpp"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "transport/tcp/socket_owner.hpp"

namespace kvferry::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration kMaxHandshakeTime = 10s;
// While the table is full, a connection must give way to a new one after this long. One whose
// greeting was made with the secret gets longer, so that strangers displace only each other.
constexpr Duration kStrangersGrace = 100ms;
constexpr Duration kPeersGrace = 2s;
// New connections wait in the kernel's backlog meanwhile.
constexpr Duration kPause = 10ms;
constexpr int kMaxAcceptsPerTurn = 16;

UniqueFd open_spare_descriptor() { return UniqueFd(open("/dev/null", O_RDONLY | O_CLOEXEC)); }

}  // namespace

Acceptor::Acceptor(const ConnectionContext& context, Socket listener, Callbacks callbacks)
    : context_(context),
      callbacks_(std::move(callbacks)),
      listener_(std::move(listener)),
      spare_descriptor_(open_spare_descriptor()) {
  resume();
}

void Acceptor::stop() {
  stopped_ = true;
  pending_.clear();
}

void Acceptor::resume() {
  wake_up_ = context_.loop->watch(listener_.descriptor(), [this] { accept_some(); });
}

void Acceptor::pause() {
  wake_up_ = context_.loop->at(Clock::now() + kPause, [this] { resume(); });
}

void Acceptor::accept_some() {
  for (int i = 0; i < kMaxAcceptsPerTurn; ++i) {
    if (pending_.size() >= kMaxPending && !make_room()) {
      pause();
      return;
    }
    if (!spare_descriptor_.valid()) spare_descriptor_ = open_spare_descriptor();
    Socket socket = listener_.accept();
    std::string refusal;
    if (!socket.valid() && (errno == EMFILE || errno == ENFILE)) {
      if (make_room()) continue;
      refusal = "could not accept a connection: " + std::generic_category().message(errno);
      spare_descriptor_ = {};
      socket = listener_.accept();
    }
    if (!socket.valid()) {
      const int cause = errno;
      if (!spare_descriptor_.valid()) spare_descriptor_ = open_spare_descriptor();
      if (cause != EAGAIN && cause != ECONNABORTED) pause();
      return;
    }
    if (!stopped_) add(std::move(socket), std::move(refusal));
  }
}

/// Drops the oldest connection whose grace has run out, and returns whether there was one.
bool Acceptor::make_room() {
  const Time now = Clock::now();
  const auto overdue = std::ranges::find_if(pending_, [&](const auto& entry) {
    const bool greeted = entry.second.connection->stream().greeted_with_secret();
    return now - entry.second.accepted >= (greeted ? kPeersGrace : kStrangersGrace);
  });
  if (overdue == pending_.end()) return false;
  drop(overdue->first, "it had not proved the secret when others were waiting");
  return true;
}

void Acceptor::add(Socket socket, std::string refusal) {
  const std::uint64_t id = ++last_id_;
  const Time now = Clock::now();
  std::string peer = "an unknown address";
  try {
    peer = socket.peer_address().text();
    auto connection =
        std::make_shared<Connection>(context_, std::move(socket), TlsStream::Side::server);
    connection->set_owner(*this, id);
    pending_[id] = {.connection = std::move(connection),
                    .peer = peer,
                    .accepted = now,
                    .deadline = context_.loop->at(
                        now + std::clamp(context_.timeout, kPeersGrace, kMaxHandshakeTime),
                        [this, id] { drop(id, "it did not prove the secret in time"); }),
                    .refusal = std::move(refusal)};
  } catch (const std::exception& error) {
    callbacks_.on_refusal(peer, error.what());
  }
}

void Acceptor::drop(std::uint64_t id, const std::string& reason) {
  const auto dropped = pending_.extract(id);
  callbacks_.on_refusal(dropped.mapped().peer, reason);
}

void Acceptor::on_frame(std::uint64_t id, Frame& frame) {
  Pending& pending = pending_.at(id);
  const auto& join = std::get<frame::Join>(frame);
  try {
    require(pending.refusal.empty(), pending.refusal);
    // A stream's token shows that it belongs to a link whose user has been checked.
    if (!context_.tls->has_secret() && join.token.empty())
      require_own_user(pending.connection->stream().socket());
  } catch (const Error& error) {
    pending.refusal = error.what();
  }
  if (pending.refusal.empty())
    pending.refusal = callbacks_.on_join(pending.connection, join, pending.peer);
  if (pending.refusal.empty()) {
    pending_.erase(id);
    return;
  }
  pending.connection->send(frame::Refuse{pending.refusal});
  pending.connection->flush();
  drop(id, std::string(pending.refusal));
}

}  // namespace kvferry::detail
