#include "store/rpc/remote_service.hpp"

#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "runtime/os/unix_socket.hpp"
#include "store/rpc/wire.hpp"

namespace kvferry::detail::store {
namespace {

template <typename Result>
Result unpack(const std::string& answer) {
  Reader reader(answer);
  if (reader.read<bool>()) {
    const auto code = std::min(reader.read<ErrorCode>(), ErrorCode::system);
    throw Error(code, reader.read<std::string>());
  }
  if constexpr (!std::is_void_v<Result>) return reader.read<Result>();
}

std::string pack_specs(std::span<const CacheSpec> specs) {
  std::string bytes = to_bytes(static_cast<std::uint32_t>(specs.size()));
  for (const CacheSpec& spec : specs) Writer(bytes).put(spec);
  return bytes;
}

class Remote final : public Directory {
 public:
  Remote(std::string address, Duration timeout) : address_(std::move(address)), timeout_(timeout) {
    UniqueFd file;
    try {
      welcome_ = greet(idle_, &file);
    } catch (const Error& error) {
      fail(error.code(), "could not connect to a store at '", address_, "': ", error.what());
    }
    pool_.emplace(std::move(file), welcome_.pool_bytes);
  }

  // A forked child may have the sockets too, so closing them would not end the session.
  ~Remote() override {
    for (const auto* lines : {&idle_, &failed_}) {
      for (const Line& line : *lines) line.socket.shut_down();
    }
  }
  Remote(const Remote&) = delete;
  Remote& operator=(const Remote&) = delete;
  Remote(Remote&&) = delete;
  Remote& operator=(Remote&&) = delete;

  [[nodiscard]] const Pool& pool() const override { return *pool_; }
  [[nodiscard]] std::int64_t page_tokens() const override { return welcome_.page_tokens; }

  std::int64_t peek(std::span<const CacheSpec> specs, const PageKeys& keys) override {
    return call<std::int64_t>(pack(Call::peek) + pack_specs(specs) + pack_keys(keys));
  }
  Hit lookup(std::span<const CacheSpec> specs, const PageKeys& keys, double ttl) override {
    return call<Hit>(pack(Call::lookup, ttl) + pack_specs(specs) + pack_keys(keys));
  }
  void release(const Hit& hit) override { call<void>(pack(Call::release, hit)); }
  Grant begin_put(const Selection& selection, const PageKeys& keys) override {
    return call<Grant>(pack(Call::begin_put, selection) + pack_keys(keys));
  }
  Grant begin_restore(const Selection& selection, const Hit& hit) override {
    return call<Grant>(pack(Call::begin_restore, selection, hit));
  }
  void finish(std::uint64_t ticket, bool moved) override {
    call<void>(pack(Call::finish, ticket, moved));
  }
  // That it can be sent shows that the session still stands.
  void finish_soon(std::uint64_t ticket, bool moved) override {
    exchange(pack(Call::finish, ticket, moved), false);
  }
  void purge(const std::string& model) override { call<void>(pack(Call::purge, model)); }
  std::uint64_t flush(std::uint64_t pages) override {
    return call<std::uint64_t>(pack(Call::flush, pages));
  }
  StoreStats stats() override { return call<StoreStats>(pack(Call::stats)); }

 private:
  struct Line {
    UnixSocket socket;
    int unread = 0;  ///< Answers that nobody waits for.
  };

  Welcome greet(std::list<Line>& lines, UniqueFd* file) const {
    const Time deadline = Clock::now() + timeout_;
    UnixSocket& socket =
        lines.emplace_back(Line{.socket = UnixSocket::connect(address_, deadline)}).socket;
    socket.send(pack(Hello{.store = welcome_.store, .session = welcome_.session}), deadline);
    return unpack<Welcome>(socket.receive(deadline, file));
  }

  template <typename Result>
  Result call(const std::string& request) {
    return unpack<Result>(exchange(request, true));
  }

  /// A lookup that reads the disk keeps its line for long, so other calls open more if they can.
  std::list<Line> take_line() {
    std::list<Line> own;
    std::unique_lock lock(mutex_);
    if (idle_.empty() && !failure_) {
      lock.unlock();
      try {
        greet(own, nullptr);
        return own;
      } catch (const Error&) {
        own.clear();
      }
      lock.lock();
      returned_.wait(lock, [&] { return !idle_.empty() || failure_; });
    }
    if (failure_) throw Error(*failure_);
    own.splice(own.end(), idle_, idle_.begin());
    return own;
  }

  std::string exchange(const std::string& request, bool await_answer) {
    std::list<Line> own = take_line();
    std::unique_lock lock(mutex_, std::defer_lock);
    try {
      const Time deadline = Clock::now() + timeout_;
      auto& [socket, unread] = own.front();
      socket.send(request, deadline);
      std::string answer;
      for (++unread; unread > (await_answer ? 0 : 1); --unread) answer = socket.receive(deadline);
      lock.lock();
      idle_.splice(idle_.begin(), own);
      returned_.notify_one();
      return answer;
    } catch (const Error& error) {
      // It stays open: the server must not reuse memory that copies of ours may still touch.
      lock.lock();
      failed_.splice(failed_.end(), own);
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
  Welcome welcome_;
  std::optional<Pool> pool_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::list<Line> idle_;
  std::list<Line> failed_;
  std::optional<Error> failure_;
};

}  // namespace

std::unique_ptr<Directory> connect_directory(const std::string& address, Duration timeout) {
  return std::make_unique<Remote>(address, timeout);
}

}  // namespace kvferry::detail::store
