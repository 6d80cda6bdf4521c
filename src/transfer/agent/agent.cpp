// The public Agent: validates arguments on the caller's thread, and posts them to the mailbox.
#include "kvferry/agent.hpp"

#include <iterator>
#include <mutex>
#include <set>
#include <thread>

#include "runtime/os/fork_guard.hpp"
#include "runtime/os/thread.hpp"
#include "transfer/agent/driver.hpp"
#include "transfer/agent/option_checks.hpp"

namespace kvferry {
namespace {

using namespace detail;

/// Parses the option `name`, whose value is `text`.
Address parse_own_address(const std::string& text, const char* name, const AgentOptions& options) {
  const Address address = Address::parse(text, name);
  require(address.loopback() || !options.secret.empty(), name, " is '", text,
          "', which is not loopback and so needs a secret");
  return address;
}

Address choose_advertised(const AgentOptions& options, const Address& listen) {
  if (options.advertise.empty()) return listen.advertised();
  const Address address = parse_own_address(options.advertise, "advertise", options);
  require(!address.wildcard(), "advertise is '", options.advertise,
          "'; expected an address that peers can reach");
  // With a port, a proxy on this host may pass connections on.
  require(address.loopback() || !listen.loopback() || address.port() != 0, "advertise is '",
          options.advertise, "', but the agent would listen only on loopback; give listen too");
  return address;
}

void validate_key(const std::string& key) {
  require_within(std::ssize(key), 1, kMaxKeyBytes, "the length of the key");
}

void require_offerable(const SpanData& span) {
  std::size_t bytes = 0;
  for (const TableSlice& table : span.tables) bytes += table.blocks.size() * sizeof table.blocks[0];
  require(bytes <= kMaxMessageBytes / 2, "the span's block tables take ", bytes,
          " B; a send allows ", kMaxMessageBytes / 2);
}

}  // namespace

class Agent::Impl {
 public:
  explicit Impl(const AgentOptions& options) : monitor_(options.log) {
    const Address listen = parse_own_address(options.listen, "listen", options);
    const Address advertised = choose_advertised(options, listen);
    loopback_ = listen.loopback();
    require_valid_options(options);
    require_unforked();
    const gpu::RelaxedCaptureScope while_starting;
    auto driver = std::make_unique<Driver>(
        options, OwnAddresses{.listen = listen, .advertised = advertised}, *mailbox_, monitor_);
    address_ = driver->address().text();
    thread_ = start_thread("kvferry-agent", [this, driver = std::move(driver)]() mutable {
      const gpu::RelaxedCaptureScope for_whole_thread;
      driver->run();
      driver.reset();
      monitor_.arena_bytes = monitor_.arena_bytes_in_use = monitor_.connections = 0;
    });
  }

  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] const Monitor& monitor() const { return monitor_; }
  [[nodiscard]] bool forked() const { return fork_guard_.forked(); }

  Mailbox& mailbox() {
    require(!forked(), "an agent cannot be used after a fork");
    return *mailbox_;
  }

  /// Validates `sources`, and returns each in its canonical numeric form.
  [[nodiscard]] std::vector<std::string> resolve(const std::vector<std::string>& sources,
                                                 int receivers) const {
    require_within(receivers, 1, kMaxReceivers, "receivers");
    require_within(std::ssize(sources), 1, kMaxPeers, "the number of sources");
    std::vector<std::string> resolved;
    std::set<std::string> seen;
    for (const std::string& source : sources) {
      const Address address = Address::parse(source, "a source");
      require(address.port() != 0, "a source is '", source,
              R"('; expected an agent's address, "host:port" or "[IPv6]:port")");
      require(address.loopback() || !loopback_, "a source is '", source,
              "', but this agent listens on loopback; give it listen, and a secret");
      require(seen.insert(resolved.emplace_back(address.text())).second, "source '", source,
              "' is listed twice");
    }
    return resolved;
  }

  void close() noexcept {
    if (forked()) return;
    const std::scoped_lock lock(closing_);
    mailbox_->close();
    if (thread_.joinable()) thread_.join();
  }

 private:
  ForkGuard fork_guard_;
  bool loopback_ = true;
  std::string address_;
  Monitor monitor_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::mutex closing_;
  std::jthread thread_;
};

Agent::Agent(const AgentOptions& options) {
  try {
    impl_ = std::make_unique<Impl>(options);
  } catch (const std::bad_alloc&) {
    fail(ErrorCode::system, "there is not enough memory to start an agent");
  }
}

Agent::~Agent() {
  close();
  // In a forked child, leak the state: the agent's thread does not exist there, and the links
  // belong to the parent.
  if (impl_->forked()) static_cast<void>(impl_.release());  // NOLINT(bugprone-unused-return-value)
}

const std::string& Agent::address() const { return impl_->address(); }
void Agent::close() noexcept { impl_->close(); }

AgentStats Agent::stats() const {
  const Monitor& monitor = impl_->monitor();
  return {.arena_bytes = monitor.arena_bytes,
          .arena_bytes_in_use = monitor.arena_bytes_in_use,
          .connections = monitor.connections,
          .open_transfers = impl_->mailbox().open_transfers()};
}

std::string Agent::metrics() const { return impl_->monitor().exposition(address(), stats()); }

bool Agent::drain(Seconds timeout) {
  return impl_->mailbox().drain(Clock::now() + to_duration(timeout, "timeout"));
}

Handle Agent::send(const std::string& key, const Span& span, const SendOptions& options) {
  Mailbox& mailbox = impl_->mailbox();
  const SpanPtr& data = Access::data(span);
  validate_key(key);
  require_offerable(*data);
  event::Send send{.key = key,
                   .span = data,
                   .exported = {},
                   .ttl = to_duration(options.ttl, "ttl"),
                   .ready = options.ready,
                   .meta = options.meta,
                   .max_ttl = to_duration(options.max_ttl, "max_ttl")};
  return mailbox.start(std::move(send), options.stream);
}

Handle Agent::receive(const std::string& key, const Span& span,
                      const std::vector<std::string>& sources, const ReceiveOptions& options) {
  Mailbox& mailbox = impl_->mailbox();
  const SpanPtr& data = Access::data(span);
  validate_key(key);
  require_writable(*data);
  event::Receive receive{.key = key,
                         .span = data,
                         .sources = impl_->resolve(sources, options.receivers),
                         .receivers = options.receivers,
                         .wait_for_send = to_duration(options.wait_for_send, "wait_for_send"),
                         .may_stage = options.may_stage};
  return mailbox.start(std::move(receive), options.stream);
}

void Agent::decline(const std::string& key, const std::vector<std::string>& sources,
                    int receivers) {
  validate_key(key);
  impl_->mailbox().notify(event::Decline{
      .key = key, .sources = impl_->resolve(sources, receivers), .receivers = receivers});
}

void Agent::renew(const std::string& key, const std::vector<std::string>& sources) {
  validate_key(key);
  impl_->mailbox().notify(event::Renew{.key = key, .sources = impl_->resolve(sources, 1)});
}

void Agent::recall(const std::string& key) {
  validate_key(key);
  impl_->mailbox().notify(event::Recall{key});
}

}  // namespace kvferry
