// The public class Store. It forwards each call to a StoreService, or starts a put or restore.
#include "kvferry/store.hpp"

#include <mutex>
#include <shared_mutex>
#include <utility>

#include "copy/policy.hpp"
#include "runtime/os/fork_guard.hpp"
#include "store/client/client.hpp"
#include "store/rpc/remote_service.hpp"
#include "store/service/local_service.hpp"

namespace kvferry {
namespace {

using namespace detail;
using namespace detail::store;

void validate_client(const ClientOptions& options) {
  detail::validate(options.policy);
  require(options.timeout.count() > 0, "timeout is ", options.timeout.count(),
          " s; expected more than 0");
  if (!options.gpu) return;
  require(*options.gpu >= 0 && *options.gpu < gpu_count(), "gpu is ", *options.gpu,
          ", but this process has ", gpu_count(), " GPUs");
}

/// All that an open Store owns. The order of the members matters: destruction must end the copies
/// first, then unpin the pool, and then unmap it.
struct StoreClient {
  StoreClient(std::unique_ptr<StoreService> store_service, const ClientOptions& options)
      : service(std::move(store_service)),
        pinner(service->pool()),
        context{.service = service.get(),
                .pinner = &pinner,
                .policy = options.policy,
                .pack = options.pack} {
    if (options.gpu) pinner.start(*options.gpu);
  }

  std::unique_ptr<StoreService> service;
  PoolPinner pinner;
  ClientContext context;
  JobThread put_thread{"kvferry-put"};
  JobThread restore_thread{"kvferry-restore"};
};

}  // namespace

class Store::Impl {
 public:
  Impl(std::unique_ptr<StoreService> service, const ClientOptions& options)
      : page_tokens(service->page_tokens()),
        tier_timeout(options.timeout / 2),
        client_(std::make_unique<StoreClient>(std::move(service), options)) {}

  ~Impl() {
    // A forked child leaks the client: it has no threads to join, and must not end the parent's
    // session.
    if (fork_guard_.forked())
      static_cast<void>(client_.release());  // NOLINT(bugprone-unused-return-value)
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  Impl(Impl&&) = delete;
  Impl& operator=(Impl&&) = delete;

  /// Calls `use(client)`, or throws if the store is closed. `close` waits for such calls to return.
  template <typename Use>
  auto with_client(const Use& use) {
    require(!fork_guard_.forked(),
            "a store cannot be used after a fork; connect or make one in the child");
    require(!closed_, "the store is closed");
    const std::shared_lock lock(mutex_);
    require(client_ != nullptr, "the store is closed");
    return use(*client_);
  }

  [[nodiscard]] bool closed() const { return closed_; }

  void close() noexcept {
    if (fork_guard_.forked()) return;
    closed_ = true;  // Set before locking, so that new calls cannot starve the close.
    const std::scoped_lock lock(mutex_);
    client_.reset();
  }

  const std::int64_t page_tokens;
  const Seconds tier_timeout;  ///< How long a call waits for the tiers by default.

 private:
  ForkGuard fork_guard_;
  std::atomic<bool> closed_{false};
  std::shared_mutex mutex_;
  std::unique_ptr<StoreClient> client_;
};

Store::Store(const StoreOptions& options, const ClientOptions& client) {
  validate_client(client);
  impl_ = std::make_unique<Impl>(
      std::make_unique<LocalService>(std::make_shared<StoreCore>(options)), client);
}

Store Store::connect(const std::string& address, const ClientOptions& client) {
  validate_client(client);
  return Store(std::make_unique<Impl>(
      connect_service(address, to_duration(client.timeout, "timeout")), client));
}

Store::Store(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Store::~Store() = default;
Store::Store(Store&& other) noexcept = default;
Store& Store::operator=(Store&& other) noexcept = default;

std::int64_t Store::page_tokens() const { return impl_->page_tokens; }

StoreStats Store::stats() const {
  return impl_->with_client([](StoreClient& client) {
    StoreStats stats = client.service->stats();
    stats.pinned_bytes = client.pinner.pinned_bytes();
    return stats;
  });
}

std::vector<ModelUsage> Store::usage() const {
  return impl_->with_client([](StoreClient& client) { return client.service->usage(); });
}

PageEvents Store::events(std::optional<std::uint64_t> after) {
  return impl_->with_client(
      [&](StoreClient& client) { return client.service->events(after.value_or(kLatestEvent)); });
}

Handle Store::put(const Span& span, const PageKeys& keys, Stream stream) {
  return impl_->with_client([&](StoreClient& client) {
    return start_put(client.context, client.put_thread, Access::data(span), keys, stream);
  });
}

std::int64_t Store::peek(std::span<const CacheSpec> specs, const PageKeys& keys) const {
  return impl_->with_client([&](StoreClient& client) { return client.service->peek(specs, keys); });
}

Hit Store::lookup(std::span<const CacheSpec> specs, const PageKeys& keys, Seconds ttl,
                  std::optional<Seconds> timeout) {
  const double seconds = timeout.value_or(impl_->tier_timeout).count();
  return impl_->with_client([&](StoreClient& client) {
    return client.service->lookup(specs, keys, ttl.count(), seconds);
  });
}

void Store::release(const Hit& hit) {
  if (hit.lease == 0) return;
  try {
    impl_->with_client([&](StoreClient& client) { client.service->release(hit); });
  } catch (const Error& error) {
    // If the client is closed or the server is gone, the lease has ended already.
    if (!impl_->closed() && error.code() != ErrorCode::peer_lost) throw;
  }
}

Handle Store::restore(const Hit& hit, const Span& span, Stream stream) {
  return impl_->with_client([&](StoreClient& client) {
    return start_restore(client.context, client.restore_thread, Access::data(span), hit, stream);
  });
}

bool Store::purge(const std::string& model) {
  const Time deadline = Clock::now() + to_duration(impl_->tier_timeout, "timeout");
  impl_->with_client([&](StoreClient& client) { client.service->purge(model); });
  while (true) {
    const PurgeProgress progress =
        impl_->with_client([](StoreClient& client) { return client.service->await_purges(); });
    if (progress != PurgeProgress::running || Clock::now() >= deadline)
      return progress == PurgeProgress::done;
  }
}

void Store::flush() {
  const auto wait_briefly = [&](std::uint64_t mark) {
    return impl_->with_client([&](StoreClient& client) { return client.service->flush(mark); });
  };
  for (std::uint64_t mark = wait_briefly(0); mark != 0;) mark = wait_briefly(mark);
}

void Store::close() noexcept {
  if (impl_) impl_->close();
}

}  // namespace kvferry
