// StoreServer: accepts connections, and passes each request to its client's LocalService.
#include <pthread.h>

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "kvferry/store.hpp"
#include "runtime/os/unix_socket.hpp"
#include "store/rpc/wire.hpp"
#include "store/schema/limits.hpp"
#include "store/service/local_service.hpp"

namespace kvferry {
namespace {

using namespace detail;
using namespace detail::store;

constexpr auto kHelloTimeout = std::chrono::seconds(10);
// A killed client's socket can close while its GPU is still writing to the pool. Its reservations
// therefore last until the process is gone, or for this long if its exit cannot be observed.
constexpr auto kClientExitTimeout = std::chrono::seconds(5);

std::string encode_error(const Error& error) {
  return encode(true, error.code(), std::string(error.what()));
}

std::string dispatch(LocalService& session, Reader& in) {
  switch (in.read<StoreCall>()) {
    case StoreCall::peek: {
      const auto specs = in.read<std::vector<CacheSpec>>();
      return encode(session.peek(specs, decode_keys(in)));
    }
    case StoreCall::lookup: {
      const auto ttl = in.read<double>();
      const auto timeout = in.read<double>();
      const auto specs = in.read<std::vector<CacheSpec>>();
      return encode(session.lookup(specs, decode_keys(in), ttl, timeout));
    }
    case StoreCall::release:
      session.release(in.read<Hit>());
      return {};
    case StoreCall::begin_put: {
      const auto selection = in.read<SpanSelection>();
      return encode(session.begin_put(selection, decode_keys(in)));
    }
    case StoreCall::begin_restore: {
      const auto selection = in.read<SpanSelection>();
      return encode(session.begin_restore(selection, in.read<Hit>()));
    }
    case StoreCall::finish: {
      const auto ticket = in.read<std::uint64_t>();
      session.finish(ticket, in.read<CopyOutcome>());
      return {};
    }
    case StoreCall::flush:
      return encode(session.flush(in.read<std::uint64_t>()));
    case StoreCall::stats:
      return encode(session.stats());
    case StoreCall::purge:
      session.purge(in.read<std::string>());
      return {};
    case StoreCall::await_purges:
      return encode(session.await_purges());
    case StoreCall::usage:
      return encode(session.usage());
    case StoreCall::events:
      return encode(session.events(in.read<std::uint64_t>()));
  }
  fail(ErrorCode::invalid_argument, "the server knows no such call");
}

std::string handle_request(LocalService& session, const std::string& request) {
  try {
    Reader in(request, kWireEncoding);
    return encode(false) + dispatch(session, in);
  } catch (const std::exception&) {
    return encode_error(current_error());
  }
}

}  // namespace

/// Runs a thread for each connection: a host has few clients, and a lookup may wait for a tier.
class StoreServer::Impl {
 public:
  Impl(const std::string& address, const StoreOptions& options)
      : listener_(address),
        core_(std::make_shared<StoreCore>(options)),
        acceptor_([this] { accept_loop(); }) {}

  ~Impl() {
    stopping_ = true;
    listener_.shut_down();
    acceptor_.join();
    for (const ServerConnection& connection : connections_) connection.socket.shut_down();
    connections_.clear();
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  Impl(Impl&&) = delete;
  Impl& operator=(Impl&&) = delete;

  [[nodiscard]] StoreStats stats() const { return core_->stats(); }

 private:
  struct ServerConnection {
    explicit ServerConnection(UniqueFd accepted) : socket(std::move(accepted)) {}

    UnixSocket socket;
    std::atomic<bool> ended{false};
    std::jthread thread;
  };

  void accept_loop() {
    pthread_setname_np(pthread_self(), "kvferry-serve");
    while (!stopping_) {
      UniqueFd accepted = listener_.accept();
      connections_.remove_if([](const ServerConnection& each) { return each.ended.load(); });
      try {
        require_system(accepted.valid(), "accept a connection");
        ServerConnection& connection = connections_.emplace_back(std::move(accepted));
        connection.thread =
            std::jthread(&Impl::serve, this, std::ref(connection), connections_.size());
      } catch (const std::exception&) {
        // The peer is another user, or descriptors or threads have run out for now.
        connections_.remove_if(
            [](const ServerConnection& each) { return !each.thread.joinable(); });
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }

  void serve(ServerConnection& connection, std::size_t open_connections) {
    UnixSocket& socket = connection.socket;
    std::shared_ptr<LocalService> session;
    try {
      const std::string hello = socket.receive(Clock::now() + kHelloTimeout);
      try {
        const StoreWelcome welcome = open_session(hello, open_connections, session);
        socket.send(encode(false, welcome), kNever, session->pool().file());
      } catch (const Error& error) {
        socket.send(encode_error(error), kNever);
        throw;
      }
      while (true) {
        const std::string reply = handle_request(*session, socket.receive(kNever));
        // Sessions end at shutdown while their clients still copy, so this reply might grant memory
        // that is in use. Do not send it.
        if (stopping_) break;
        socket.send(reply, kNever);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the connection is over.
    }
    socket.shut_down();
    if (session && !stopping_ && session->writing())
      socket.await_exit(Clock::now() + kClientExitTimeout);
    session.reset();
    connection.ended = true;
  }

  /// Checks a StoreHello, and sets `session` to a new session or to the one that the hello names.
  StoreWelcome open_session(const std::string& message, std::size_t open_connections,
                            std::shared_ptr<LocalService>& session) {
    Reader in(message, kWireEncoding);
    require(in.read<std::uint32_t>() == kWireMagic, "this is a kvferry store's socket");
    const auto version = in.read<std::uint32_t>();
    require_match(version == kWireVersion, "the server speaks version ", kWireVersion,
                  " of the protocol, and this client ", version, "; run one release in both");
    if (open_connections > kMaxConnections) {
      fail(ErrorCode::system, "the server has its limit of ", kMaxConnections, " connections");
    }
    auto hello = in.read<StoreHello>();
    const std::scoped_lock lock(mutex_);
    std::erase_if(sessions_, [](const auto& each) { return each.second.expired(); });
    if (hello.session == 0) {
      hello.session = ++last_session_;
      sessions_[hello.session] = session = std::make_shared<LocalService>(core_);
    } else if (hello.store == core_->id()) {
      session = sessions_[hello.session].lock();
    }
    if (!session) fail(ErrorCode::peer_lost, "the server has restarted");
    return {.store = core_->id(),
            .session = hello.session,
            .page_tokens = session->page_tokens(),
            .pool_bytes = session->pool().bytes()};
  }

  UnixListener listener_;
  std::shared_ptr<StoreCore> core_;
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  /// Owned by the threads of their connections, so a session ends with its last connection.
  std::map<std::uint64_t, std::weak_ptr<LocalService>> sessions_;
  std::uint64_t last_session_ = 0;
  std::list<ServerConnection> connections_;
  std::thread acceptor_;
};

StoreServer::StoreServer(const std::string& address, const StoreOptions& options)
    : impl_(std::make_unique<Impl>(address, options)) {}

StoreServer::~StoreServer() = default;

StoreStats StoreServer::stats() const { return impl_->stats(); }

}  // namespace kvferry
