#include "store/rpc/remote_service.hpp"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "runtime/os/unix_socket.hpp"
#include "store/rpc/wire.hpp"

namespace kvferry::detail::store {
namespace {

/// Returns the result in a reply, or throws the error in it.
template <typename Result>
Result decode_reply(const std::string& reply) {
  Reader reader(reply, kWireEncoding);
  if (reader.read<bool>()) {
    const auto code = std::min(reader.read<ErrorCode>(), ErrorCode::system);
    throw Error(code, reader.read<std::string>());
  }
  if constexpr (!std::is_void_v<Result>) return reader.read<Result>();
}

std::string encode_specs(std::span<const CacheSpec> specs) {
  std::string bytes = to_bytes(static_cast<std::uint32_t>(specs.size()));
  for (const CacheSpec& spec : specs) Writer(bytes, kWireEncoding).put(spec);
  return bytes;
}

class RemoteService final : public StoreService {
 public:
  RemoteService(std::string address, Duration timeout)
      : address_(std::move(address)), timeout_(timeout) {
    UniqueFd file;
    try {
      welcome_ = open_connection(idle_, &file);
    } catch (const Error& error) {
      fail(error.code(), "could not connect to a store at '", address_, "': ", error.what());
    }
    pool_.emplace(std::move(file), welcome_.pool_bytes);
  }

  // A forked child may have the sockets too, so closing them would not end the session.
  ~RemoteService() override {
    for (const auto* connections : {&idle_, &failed_}) {
      for (const ClientConnection& connection : *connections) connection.socket.shut_down();
    }
  }
  RemoteService(const RemoteService&) = delete;
  RemoteService& operator=(const RemoteService&) = delete;
  RemoteService(RemoteService&&) = delete;
  RemoteService& operator=(RemoteService&&) = delete;

  [[nodiscard]] const HostPool& pool() const override { return *pool_; }
  [[nodiscard]] std::int64_t page_tokens() const override { return welcome_.page_tokens; }

  std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) override {
    return call<std::int64_t>(encode(StoreCall::peek) + encode_specs(specs) + encode_keys(keys));
  }
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl,
             double timeout) override {
    // A reply that came after `timeout_` would lose the store.
    timeout = std::min(timeout, 0.9 * seconds(timeout_));
    return call<Hit>(encode(StoreCall::lookup, ttl, timeout) + encode_specs(specs) +
                     encode_keys(keys));
  }
  void release(const Hit& hit) override { call<void>(encode(StoreCall::release, hit)); }
  PoolGrant begin_put(const SpanSelection& selection, const PageKeys& keys) override {
    return call<PoolGrant>(encode(StoreCall::begin_put, selection) + encode_keys(keys));
  }
  PoolGrant begin_restore(const SpanSelection& selection, const Hit& hit) override {
    return call<PoolGrant>(encode(StoreCall::begin_restore, selection, hit));
  }
  void finish(std::uint64_t ticket, const CopyOutcome& outcome) override {
    call<void>(encode(StoreCall::finish, ticket, outcome));
  }
  // The reply is not awaited. A successful send shows that the session, and so the grant, lasted.
  void finish_async(std::uint64_t ticket, const CopyOutcome& outcome) override {
    send_request(encode(StoreCall::finish, ticket, outcome), false);
  }
  void purge(const std::string& model) override { call<void>(encode(StoreCall::purge, model)); }
  PurgeProgress await_purges() override {
    return call<PurgeProgress>(encode(StoreCall::await_purges));
  }
  std::uint64_t flush(std::uint64_t mark) override {
    return call<std::uint64_t>(encode(StoreCall::flush, mark));
  }
  StoreStats stats() override { return call<StoreStats>(encode(StoreCall::stats)); }
  std::vector<ModelUsage> usage() override {
    return call<std::vector<ModelUsage>>(encode(StoreCall::usage));
  }
  PageEvents events(std::uint64_t after) override {
    return call<PageEvents>(encode(StoreCall::events, after));
  }

 private:
  struct ClientConnection {
    UnixSocket socket;
    int unread_replies = 0;  ///< Replies to `finish_async`, which the next call skips.
  };

  StoreWelcome open_connection(std::list<ClientConnection>& connections, UniqueFd* file) const {
    const Time deadline = Clock::now() + timeout_;
    UnixSocket& socket =
        connections
            .emplace_back(ClientConnection{.socket = UnixSocket::connect(address_, deadline)})
            .socket;
    socket.send(encode(kWireMagic, kWireVersion,
                       StoreHello{.store = welcome_.store, .session = welcome_.session}),
                deadline);
    return decode_reply<StoreWelcome>(socket.receive(deadline, file));
  }

  template <typename Result>
  Result call(const std::string& request) {
    return decode_reply<Result>(send_request(request, true));
  }

  /// Takes an idle connection, as a list of one. If none is idle, tries to open another before it
  /// waits, because a lookup that reads the disk occupies its connection for a long time.
  std::list<ClientConnection> take_connection() {
    std::list<ClientConnection> taken;
    std::unique_lock lock(mutex_);
    if (idle_.empty() && !failure_) {
      lock.unlock();
      try {
        open_connection(taken, nullptr);
        return taken;
      } catch (const Error&) {
        taken.clear();
      }
      lock.lock();
      returned_.wait(lock, [&] { return !idle_.empty() || failure_; });
    }
    if (failure_) throw Error(*failure_);
    taken.splice(taken.end(), idle_, idle_.begin());
    return taken;
  }

  std::string send_request(const std::string& request, bool await_reply) {
    std::list<ClientConnection> taken = take_connection();
    std::unique_lock lock(mutex_, std::defer_lock);
    try {
      const Time deadline = Clock::now() + timeout_;
      auto& [socket, unread_replies] = taken.front();
      socket.send(request, deadline);
      std::string reply;
      for (++unread_replies; unread_replies > (await_reply ? 0 : 1); --unread_replies)
        reply = socket.receive(deadline);
      lock.lock();
      idle_.splice(idle_.begin(), taken);
      returned_.notify_one();
      return reply;
    } catch (const Error& error) {
      // Keep the connection open. Closing it could end the session, and the server would then reuse
      // memory that this client's copies may still touch.
      lock.lock();
      failed_.splice(failed_.end(), taken);
      failure_.emplace(
          error.code() == ErrorCode::timeout ? ErrorCode::timeout : ErrorCode::peer_lost,
          concat("the store at '", address_, "' is lost: ", error.what(),
                 "; close this client and connect again"));
      returned_.notify_all();
      throw Error(*failure_);
    }
  }

  std::string address_;
  Duration timeout_;
  StoreWelcome welcome_;
  std::optional<HostPool> pool_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::list<ClientConnection> idle_;
  std::list<ClientConnection> failed_;
  std::optional<Error> failure_;  ///< Once set, every call throws it.
};

}  // namespace

std::unique_ptr<StoreService> connect_service(const std::string& address, Duration timeout) {
  return std::make_unique<RemoteService>(address, timeout);
}

}  // namespace kvferry::detail::store
