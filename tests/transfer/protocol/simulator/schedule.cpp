#include "transfer/protocol/simulator/schedule.hpp"

#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "support/network.hpp"
#include "support/rank.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;
using Kind = Network::Kind;

constexpr std::size_t kNodes = 3;
constexpr detail::Duration kTtl = 20s;
constexpr std::uint64_t kReusedContent = 99;

class Schedule {
 public:
  Schedule(std::uint64_t seed, SimulationTotals& totals)
      : random_(seed), network_(0, seed), totals_(&totals), fault_free_(random_.one_in(4)) {
    for (std::size_t node = 0; node < kNodes; ++node) {
      detail::ProtocolOptions options = Network::options();
      if (random_.one_in(fault_free_ ? 8 : 3)) options.path = Path::direct;
      options.checksum = random_.one_in(6);
      network_.add(options);
    }
    if (random_.one_in(2)) network_.use_lane(detail::LaneKind::shared_memory);
    if (random_.one_in(8)) {
      add_all_to_all();
    } else {
      for (std::size_t count = 1 + random_.below(3); count > 0; --count) add_any_request();
    }
  }

  void run() {
    while (!calls_.empty()) {
      std::swap(calls_[random_.below(calls_.size())], calls_.back());
      const Call call = std::move(calls_.back());
      calls_.pop_back();
      call();
      run_steps(random_.below(30));
    }
    for (const Transfer* got : gated_) network_.make_ready(*got);
    run_steps(random_.below(100));
    if (fault_free_) check_that_slow_kernels_cause_no_timeout();
    network_.release();
    if (fault_free_) check_that_all_went_well();
    network_.advance(kTtl + 3 * Network::kTimeout);
    check_the_end();
    check_that_peers_can_reconnect();
  }

 private:
  using Call = std::function<void()>;

  struct Destination {
    Rank rank;
    std::vector<std::byte> at_finish{};
  };

  void add_any_request() {
    const std::size_t first = random_.below(kNodes);
    std::vector<std::size_t> sources = {first};
    if (random_.one_in(2)) sources.push_back((first + 1) % kNodes);
    std::vector<std::size_t> receivers = {(first + 2) % kNodes};
    if (random_.one_in(2)) receivers.push_back(first);
    add_request(sources, receivers, random_.among({1, 5, 24}), false);
  }

  /// Every node reads from all three, which fills its arena, and all nodes start to grant at once.
  void add_all_to_all() {
    for (std::size_t from = 0; from < kNodes; ++from) {
      for (std::size_t to = 0; to < kNodes; ++to) add_request({from}, {to}, 24, true);
    }
  }

  void add_request(const std::vector<std::size_t>& sources,
                   const std::vector<std::size_t>& receivers, std::int64_t tokens, bool gated) {
    const std::string key = std::to_string(++requests_);
    const bool halves = sources.size() == 2 && random_.one_in(2);
    for (std::int64_t i = 0; const std::size_t node : sources) {
      RankShape shape = bulky(random_.bits(), tokens);
      if (halves) shape.planes[0].heads = heads(i, i + 1, 2);
      ++i;
      if (fault_free_ || !random_.one_in(20))
        calls_.emplace_back([=, this] { send(node, key, shape, !gated && random_.one_in(3)); });
    }
    for (const std::size_t node : receivers) {
      calls_.emplace_back([=, this, count = static_cast<int>(receivers.size())] {
        if (!network_.is_up(node)) return;
        if (gated || !random_.one_in(12)) {
          receive(node, key, tokens, sources, count, gated);
          return;
        }
        for (const std::size_t source : sources) network_.decline(node, key, source, count);
      });
    }
  }

  void send(std::size_t node, const std::string& key, const RankShape& shape, bool in_waves) {
    if (!network_.is_up(node)) return;
    Rank& rank = sources_.emplace_back(shape);
    const Request whole{.tokens = range(0, shape.tokens)};
    const detail::Duration ttl = !fault_free_ && random_.one_in(8) ? 200ms : kTtl;
    Transfer& sent =
        network_.send(node, key, in_waves ? rank.span(whole) : rank.hold(whole), ttl, !in_waves);
    // The engine reuses the blocks as soon as it has them back.
    track(sent, [&rank, whole] { rank.hold({.tokens = whole.tokens, .content = kReusedContent}); });
    if (!in_waves) return;
    for (const int layer : {0, 1}) {
      for (const std::int64_t stop : {random_.between(0, shape.tokens), shape.tokens}) {
        calls_.emplace_back([this, &rank, &sent, layer, stop] {
          if (sent.done) return;
          rank.hold({.tokens = range(0, stop), .options = {.layers = {{layer}}}});
          network_.make_ready(sent, {.marks = {{.layer = layer, .stop = stop}}});
        });
      }
    }
  }

  Transfer& receive(std::size_t node, const std::string& key, std::int64_t tokens,
                    const std::vector<std::size_t>& sources, int receivers, bool gated) {
    Destination& destination =
        destinations_.emplace_back(Destination{.rank = Rank(bulky(random_.bits(), tokens))});
    const Span target = destination.rank.expect({.tokens = range(0, tokens)});
    Transfer& got = network_.receive(node, key, target, sources, receivers, !gated);
    if (gated) gated_.push_back(&got);
    track(got, [this, &destination, &got] {
      ++(got.error ? totals_->failed : totals_->succeeded);
      check_rule(got.error || destination.rank.difference().empty(), 3,
                 "a success has wrong bytes");
      check_rule(!got.error || std::strstr(got.error->what(), "checksum") == nullptr, 3,
                 "blocks were not held until the last read");
      destination.at_finish = destination.rank.read();
    });
    return got;
  }

  void track(Transfer& transfer, Call at_finish) {
    transfers_.push_back(&transfer);
    transfer.on_finish = std::move(at_finish);
    if (transfer.done) transfer.on_finish();
  }

  void run_steps(std::size_t count) {
    for (; count > 0; --count) {
      totals_->steps += network_.step() ? 1U : 0U;
      if (!fault_free_ && random_.one_in(60)) inject_fault(random_.below(kNodes));
    }
  }

  void inject_fault(std::size_t node) {
    ++totals_->faults;
    const detail::Duration time = random_.among({1, 30, 300, 1500}) * 1ms;
    switch (random_.below(10)) {
      case 0:
        network_.cut(node);
        break;
      case 1:
        network_.freeze(node);
        network_.advance(time);
        network_.thaw(node);
        break;
      case 2:
        network_.delay(time);
        break;
      case 3:
        network_.fail_next(random_.one_in(2) ? Kind::gather : Kind::write);
        break;
      case 4:
        network_.crash(node, random_.one_in(2));
        calls_.emplace_back([this, node] { network_.restart(node); });
        break;
      case 5:
        // Reads, or scatters of borrowed chunks, land long after their link has gone.
        network_.hold(random_.one_in(2) ? Kind::read : Kind::write);
        network_.advance(time);
        if (random_.one_in(2)) network_.hold_nothing();
        break;
      default:
        if (!transfers_.empty()) network_.cancel(*transfers_[random_.below(transfers_.size())]);
    }
  }

  void check_that_slow_kernels_cause_no_timeout() {
    network_.hold(random_.one_in(2) ? Kind::gather : Kind::write);
    network_.advance(3 * Network::kTimeout);
    for (const Transfer* transfer : transfers_)
      check_rule(!transfer->error, 5, transfer->error ? transfer->error->what() : "");
  }

  void check_that_all_went_well() const {
    for (const Transfer* transfer : transfers_) {
      check_rule(transfer->done, 6, "nothing went wrong, and yet a transfer is stuck");
      check_rule(!transfer->error, 6, transfer->error ? transfer->error->what() : "");
    }
  }

  void check_the_end() const {
    const std::string leftovers = network_.leftovers();
    check_rule(leftovers.empty(), 2, leftovers);
    for (const Destination& destination : destinations_)
      check_rule(destination.rank.read() == destination.at_finish, 1,
                 "blocks were written after the end");
    for (const Rank& source : sources_)
      check_rule(source.difference().empty(), 1, "a source was written");
  }

  // An idle link does not notice that its peer has vanished, so the first attempt may fail.
  void check_that_peers_can_reconnect() {
    const std::size_t from = random_.below(kNodes);
    const std::size_t to = random_.below(kNodes);
    fault_free_ = true;
    network_.clear_faults();
    for (const char* key : {"first", "second"}) {
      send(from, key, bulky(1, 1), false);
      const Transfer& got = receive(to, key, 1, {from}, 1, false);
      network_.advance(2 * Network::kTimeout);
      if (got.done && !got.error) return;
    }
    check_rule(false, 7, "a peer cannot be read from after its troubles");
  }

  Random random_;
  Network network_;
  SimulationTotals* totals_;
  bool fault_free_;  ///< No fault is injected, so every transfer must succeed.
  int requests_ = 0;
  std::deque<Rank> sources_;
  std::deque<Destination> destinations_;
  std::vector<Call> calls_;  ///< What the engines have yet to do, in any order.
  std::vector<const Transfer*> transfers_;
  std::vector<const Transfer*> gated_;
};

}  // namespace

void run_schedule(std::uint64_t seed, SimulationTotals& totals) { Schedule(seed, totals).run(); }

}  // namespace kvferry::test
