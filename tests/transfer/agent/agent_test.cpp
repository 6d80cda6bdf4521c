// Real agents of one process, on loopback.
#include "kvferry/agent.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <deque>
#include <thread>

#include "runtime/os/unique_fd.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

constexpr std::uint64_t kSmallArena = 64U << 10U;
constexpr Range kTokens = range(0, 64);

AgentOptions staged(std::uint64_t arena_bytes = kSmallArena) {
  return {.path = Path::staged, .transport = "tcp", .arena_bytes = arena_bytes};
}

AgentOptions in_shared_memory() { return {.path = Path::staged, .arena_bytes = kSmallArena}; }

AgentOptions direct() { return {.path = Path::direct, .transport = "tcp"}; }

std::optional<Error> wait_for_error(const Handle& handle) {
  return error_of([&] { handle.wait(kPatience); });
}

bool eventually(const std::function<bool()>& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

bool arena_empties(const Agent& agent) {
  return eventually([&] { return agent.stats().arena_bytes_in_use == 0; });
}

/// Moves a request and checks it. Returns the receiver's stats.
Stats move(Agent& sender, Rank& source, Agent& receiver, Rank& destination,
           const Request& request) {
  const std::string key = std::to_string(request.content);
  const Handle sent = sender.send(key, source.hold(request));
  const Handle got = receiver.receive(key, destination.expect(request), {sender.address()});
  EXPECT_TRUE(no_error(wait_for_error(got)));
  EXPECT_EQ(destination.difference(), "");
  EXPECT_TRUE(no_error(wait_for_error(sent)));
  EXPECT_EQ(sent.stats().bytes, got.stats().bytes);
  EXPECT_EQ(sent.stats().path, got.stats().path);
  EXPECT_EQ(sent.stats().lane, got.stats().lane);
  return got.stats();
}

void check_random_transfers(std::uint64_t first_seed, std::uint64_t count, Device from, Device to,
                            const AgentOptions& options) {
  std::deque<Agent> senders;
  Agent receiver(options);
  for (std::uint64_t seed = first_seed; seed < first_seed + count; ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario = random_scenario(seed, from, to);
    const std::string key = std::to_string(seed);
    std::vector<Handle> handles;
    std::vector<std::string> addresses;
    for (std::size_t i = 0; i < scenario.sources.size(); ++i) {
      Agent& sender = i < senders.size() ? senders[i] : senders.emplace_back(options);
      handles.push_back(sender.send(key, scenario.sources[i]));
      addresses.push_back(sender.address());
    }
    const Handle got = receiver.receive(key, scenario.target, addresses);
    EXPECT_TRUE(no_error(wait_for_error(got)));
    EXPECT_EQ(scenario.destination.difference(), "");
    std::uint64_t sent_bytes = 0;
    for (const Handle& sent : handles) {
      EXPECT_TRUE(no_error(wait_for_error(sent)));
      sent_bytes += sent.stats().bytes;
    }
    EXPECT_EQ(sent_bytes, scenario.destination.cell_bytes());
    if (testing::Test::HasFailure()) return;
  }
}

// Ranks are declared before agents throughout, so that memory outlives the work on it.
using Agents = OnEachDevice;

TEST_P(Agents, RandomLayoutsStagedMatchTheOracle) {
  check_random_transfers(20000, rounds(150), device(), device(), staged());
}

TEST_P(Agents, RandomLayoutsInSharedMemoryMatchTheOracle) {
  check_random_transfers(70000, rounds(150), device(), device(), in_shared_memory());
}

TEST_P(Agents, RandomLayoutsDirectMatchTheOracle) {
  check_random_transfers(30000, rounds(150), device(), device(), direct());
}

TEST_P(Agents, RandomLayoutsHaveEqualChecksumsOnEachLane) {
  for (AgentOptions options : {staged(), in_shared_memory(), direct()}) {
    options.checksum = true;
    check_random_transfers(60000, rounds(50), device(), device(), options);
  }
}

TEST_P(Agents, StatsTellThePathThatWasChosen) {
  Rank source(bulky(1), device());
  Rank destination(bulky(2), device());
  Agent sender({.transport = "tcp"});
  Agent receiver({.transport = "tcp"});
  const Stats stats = move(sender, source, receiver, destination, {.tokens = kTokens});
  EXPECT_EQ(stats.bytes, destination.cell_bytes());
  EXPECT_EQ(stats.path, device().is_gpu() ? "direct" : "staged");
  EXPECT_EQ(stats.lane, device().is_gpu() ? "direct" : "tcp");
  EXPECT_EQ(stats.reason.empty(), device().is_gpu());
  EXPECT_EQ(stats.launches, device().is_gpu() ? 1 : stats.chunks);
  EXPECT_EQ(receiver.stats().arena_bytes == 0, device().is_gpu());
}

TEST_P(Agents, OnOneHostOnlyTheSenderNeedsAnArena) {
  Rank source(bulky(1, 1024), device());
  Rank destination(bulky(2, 1024), device());
  const AgentOptions options{.path = Path::staged, .arena_bytes = 1U << 20U};
  Agent sender(options);
  Agent receiver(options);
  const Stats stats = move(sender, source, receiver, destination, {.tokens = range(0, 1024)});
  EXPECT_EQ(stats.path, "staged");
  EXPECT_EQ(stats.lane, "shared_memory");
  EXPECT_GT(stats.chunks, 2U);
  EXPECT_EQ(receiver.stats().arena_bytes, 0U);
}

TEST_P(Agents, DirectFailsWhereTheSourceWithholdsItsCache) {
  Rank source(bulky(1), device());
  const Rank destination(bulky(2), device());
  Agent sender(staged());
  Agent receiver(direct());
  sender.send("req", source.hold({.tokens = kTokens}));
  const Handle got =
      receiver.receive("req", destination.span({.tokens = kTokens}), {sender.address()});
  EXPECT_TRUE(is_error(wait_for_error(got), ErrorCode::mismatch, {"\"direct\"", "\"staged\""}));
  EXPECT_EQ(destination.difference(), "");
}

TEST_P(Agents, APlanTooLargeToTravelInItsLaunch) {
  RankShape shape{.planes = {{.axes = "block head dim", .rows = 1, .dims = {8}}}, .tokens = 9000};
  Rank source(shape, device());
  shape.seed = 1;
  Rank destination(shape, device());
  for (std::uint64_t content = 1; const AgentOptions& options : {staged(1U << 20U), direct()}) {
    Agent sender(options);
    Agent receiver(options);
    move(sender, source, receiver, destination, {.tokens = range(0, 9000), .content = content++});
  }
}

TEST_P(Agents, FanOutAndFanIn) {
  const auto shape = [](Heads share, const char* axes) {
    return RankShape{
        .planes = {{.axes = axes, .heads = share}, {.name = "index", .replicated = true}},
        .seed = static_cast<std::uint64_t>(share.start + share.stop)};
  };
  const Request request{.tokens = kTokens};
  Rank whole(shape(heads(0, 4, 4), "block token head dim"), device());
  Rank again(shape(heads(0, 4, 4), "head block token dim"), device());
  std::array halves = {Rank(shape(heads(0, 2, 4), "block head token dim"), device()),
                       Rank(shape(heads(2, 4, 4), "block head token dim"), device())};
  Agent outer(staged());
  std::array<Agent, 2> inner = {Agent(staged()), Agent(staged())};

  std::vector<Handle> handles = {outer.send("out", whole.hold(request))};
  for (std::size_t i = 0; i < 2; ++i) {
    handles.push_back(inner.at(i).receive("out", halves.at(i).expect(request), {outer.address()},
                                          {.receivers = 2}));
  }
  for (const Handle& handle : handles) ASSERT_TRUE(no_error(wait_for_error(handle)));
  for (const Rank& half : halves) EXPECT_EQ(half.difference(), "");

  const Handle got =
      outer.receive("in", again.expect(request), {inner[0].address(), inner[1].address()});
  const std::array sent = {inner[0].send("in", halves[0].span(request)),
                           inner[1].send("in", halves[1].span(request))};
  for (const Handle& handle : {got, sent[0], sent[1]})
    ASSERT_TRUE(no_error(wait_for_error(handle)));
  EXPECT_EQ(again.difference(), "");
  EXPECT_EQ(sent[0].stats().bytes + sent[1].stats().bytes, again.cell_bytes());
}

TEST_P(Agents, EightContextParallelRanksShareThreeBlocks) {
  const Request request{.tokens = range(0, 12)};
  Rank source({.seed = 1}, device());
  std::deque<Rank> ranks;
  std::deque<Agent> receivers;
  Agent sender(staged());
  const Handle sent = sender.send("req", source.hold(request));
  for (int rank = 0; rank < 8; ++rank) {
    Rank& own =
        ranks.emplace_back(RankShape{.token_shard = {.rank = rank, .size = 8, .run = 4}}, device());
    EXPECT_FALSE(sent.done());
    const Handle got = receivers.emplace_back(staged()).receive(
        "req", own.expect(request), {sender.address()}, {.receivers = 8});
    EXPECT_TRUE(no_error(wait_for_error(got)));
    EXPECT_EQ(got.stats().path, rank < 3 ? "staged" : "none");
    EXPECT_EQ(own.difference(), "");
  }
  EXPECT_TRUE(no_error(wait_for_error(sent)));
  EXPECT_EQ(sent.stats().bytes, source.cell_bytes());
}

void check_a_burst_both_ways(std::int64_t count, Device device, const AgentOptions& options) {
  const RankShape shape{.planes = {{.dtype = {.name = "void", .bytes = 128}, .dims = {1}}},
                        .tokens = 20,
                        .slots = count};
  Rank source(shape, device);
  RankShape other = shape;
  other.seed = 1;
  Rank destination(other, device);
  std::vector<std::pair<Span, Span>> spans;
  for (std::int64_t slot = 0; slot < count; ++slot) {
    const Request request{.tokens = range(0, 1 + slot % 20), .content = spans.size(), .slot = slot};
    spans.emplace_back(source.expect(request), destination.expect(request));
  }
  source.hold({});  // Writes all that was expected.

  std::array<Agent, 2> agents = {Agent(options), Agent(options)};
  std::vector<Handle> handles;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    Agent& sender = agents.at(i % 2);
    handles.push_back(sender.send(std::to_string(i), spans[i].first));
    handles.push_back(
        agents.at(1 - i % 2).receive(std::to_string(i), spans[i].second, {sender.address()}));
  }
  for (const Handle& handle : handles) ASSERT_TRUE(no_error(wait_for_error(handle)));
  EXPECT_EQ(destination.difference(), "");
  for (const Agent& agent : agents) {
    EXPECT_TRUE(arena_empties(agent));
    EXPECT_EQ(agent.stats().arena_bytes, kSmallArena);
  }
}

TEST_P(Agents, ABurstBothWaysPassesThroughSmallArenas) {
  for (const AgentOptions& options : {staged(), in_shared_memory()})
    check_a_burst_both_ways(static_cast<std::int64_t>(rounds(500)), device(), options);
}

TEST_P(Agents, AWarmTransferAllocatesNothing) {
  Rank source(bulky(1), device());
  Rank destination(bulky(2), device());
  for (const AgentOptions& options : {staged(), in_shared_memory(), direct()}) {
    Agent sender(options);
    Agent receiver(options);
    move(sender, source, receiver, destination, {.tokens = kTokens});
    const std::uint64_t before = detail::allocation_count();
    for (std::uint64_t content = 2; content < 6; ++content) {
      move(sender, source, receiver, destination, {.tokens = kTokens, .content = content});
    }
    EXPECT_EQ(detail::allocation_count(), before);
  }
}

TEST_P(Agents, TenTimesTheTokensNeedNoMoreStagingMemory) {
  Rank source(bulky(1, 640), device());
  Rank destination(bulky(2, 640), device());
  Agent sender(staged());
  Agent receiver(staged());
  const Stats small = move(sender, source, receiver, destination, {.tokens = kTokens});
  const Stats large =
      move(sender, source, receiver, destination, {.tokens = range(0, 640), .content = 2});
  EXPECT_EQ(large.bytes, 10 * small.bytes);
  EXPECT_EQ(large.staging_bytes, small.staging_bytes);
  EXPECT_EQ(receiver.stats().arena_bytes, kSmallArena);
}

TEST_P(Agents, CloseDrainsTheWorkInFlight) {
  const Request request{.tokens = range(0, 1024)};
  Rank source(bulky(1, 1024), device());
  const Span held = source.hold(request);
  for (int round = 0; round < 8; ++round) {
    const bool sender_closes = round % 2 == 0;
    const AgentOptions options = round < 4 ? staged() : in_shared_memory();
    Rank destination(bulky(2, 1024), device());
    Agent sender(options);
    Agent receiver(options);
    const Handle sent = sender.send("req", held);
    const Handle got = receiver.receive("req", destination.expect(request), {sender.address()});
    ASSERT_TRUE(eventually([&] { return got.done() || sender.stats().arena_bytes_in_use > 0; }));
    Agent& closing = sender_closes ? sender : receiver;
    closing.close();
    EXPECT_TRUE((sender_closes ? sent : got).done());
    EXPECT_EQ(closing.stats().arena_bytes, 0U);
    EXPECT_TRUE((sender_closes ? got : sent).done_within(kPatience));
    EXPECT_TRUE(wait_for_error(got) || destination.difference().empty());
    EXPECT_TRUE(arena_empties(sender_closes ? receiver : sender));
  }
}

TEST_P(Agents, ACancelInMidTransferLeavesTheLinkUsable) {
  const Request request{.tokens = range(0, 256), .content = 100};
  Rank source(bulky(1, 256), device());
  Rank destination(bulky(2, 256), device());
  Agent sender(in_shared_memory());
  std::array<Agent, 2> receivers = {Agent(staged()), Agent(in_shared_memory())};
  for (std::size_t round = 0; round < 40; ++round) {
    Agent& receiver = receivers.at(round % 2);
    const std::string key = "cancelled-" + std::to_string(round);
    const Handle sent = sender.send(key, source.span(request));
    const Handle got = receiver.receive(key, destination.span(request), {sender.address()});
    ASSERT_TRUE(eventually([&] { return got.done() || sender.stats().arena_bytes_in_use > 0; }));
    if (round % 3 != 0) sent.cancel();
    if (round % 3 != 1) got.cancel();
    for (const auto& error : {wait_for_error(sent), wait_for_error(got)}) {
      EXPECT_TRUE(!error || error->code() == ErrorCode::cancelled) << error->what();
    }
    ASSERT_TRUE(arena_empties(sender));
    ASSERT_TRUE(arena_empties(receiver));
  }
  move(sender, source, receivers[0], destination, request);
  move(sender, source, receivers[1], destination, {.tokens = request.tokens, .content = 101});
}

TEST_P(Agents, APeerRestartsAtItsAddress) {
  Rank source(bulky(1), device());
  Rank destination(bulky(2), device());
  Agent receiver(staged());
  AgentOptions options = staged();
  for (std::uint64_t life = 1; life <= 3; ++life) {
    Agent sender(options);
    options.listen = sender.address();
    move(sender, source, receiver, destination, {.tokens = kTokens, .content = life});
    const Handle orphan =
        receiver.receive("orphan", destination.span({.tokens = kTokens}), {sender.address()});
    // Once this later transfer has been answered, the orphan's Ask has arrived on the old link too.
    move(sender, source, receiver, destination, {.tokens = range(0, 0), .content = 100});
    sender.close();
    EXPECT_TRUE(
        is_error(wait_for_error(orphan), ErrorCode::peer_lost, {"'orphan'", sender.address()}));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Agents, each_device(), device_name);

using AgentsGpu = NeedsGpu;

TEST_F(AgentsGpu, RandomLayoutsFromTheHost) {
  for (const AgentOptions& options : {staged(), in_shared_memory()})
    check_random_transfers(40000, 15, Device::cpu(), Device::gpu(), options);
}

TEST_F(AgentsGpu, RandomLayoutsToTheHost) {
  for (const char* transport : {"tcp", "auto"}) {
    check_random_transfers(50000, 15, Device::gpu(), Device::cpu(),
                           {.transport = transport, .arena_bytes = kSmallArena});
  }
}

class OneAgent : public testing::Test {
 protected:
  Rank rank_{RankShape{}};
  Span span_ = rank_.hold({.tokens = kTokens});
  Agent agent_{staged()};
  std::vector<std::string> itself_ = {agent_.address()};
};

TEST(AgentOptions, ErrorsNameTheBadOption) {
  const auto making = [](const AgentOptions& options) {
    return [options] { const Agent agent(options); };
  };
  // The transport is wrong too, so that nothing is bound even if the check should go missing.
  EXPECT_TRUE(
      refused(making({.listen = "192.0.2.1", .transport = ""}), {"'192.0.2.1'", "needs a secret"}));
  EXPECT_TRUE(
      refused(making({.advertise = "192.0.2.1"}), {"advertise is '192.0.2.1'", "a secret"}));
  EXPECT_TRUE(refused(making({.secret = "s", .advertise = "0.0.0.0"}), {"peers can reach"}));
  EXPECT_TRUE(refused(making({.secret = "s", .advertise = "192.0.2.1"}), {"give listen too"}));
  EXPECT_TRUE(refused(making({.listen = "7000"}), {"expected a host"}));
  EXPECT_TRUE(refused(making({.transport = "pigeon"}), {"'pigeon'"}));
  EXPECT_TRUE(refused(making({.arena_bytes = 1000}), {"arena_bytes is 1000"}));
  EXPECT_TRUE(refused(making({.timeout = Seconds(-1)}), {"timeout is -1"}));
}

TEST(AgentOptions, AdvertiseReplacesTheAddress) {
  EXPECT_EQ(Agent({.secret = "s", .advertise = "192.0.2.7:81"}).address(), "192.0.2.7:81");
}

TEST_F(OneAgent, ItsPortCannotBeTakenTwice) {
  const auto error = error_of([&] { const Agent second({.listen = agent_.address()}); });
  EXPECT_TRUE(is_error(error, ErrorCode::system, {agent_.address()}));
}

TEST_F(OneAgent, ErrorsNameTheBadArgument) {
  const std::string& address = agent_.address();
  EXPECT_TRUE(refused([&] { agent_.send("", span_); }, {"key is 0"}));
  EXPECT_TRUE(refused([&] { agent_.send("req", span_, {.ttl = Seconds(-2)}); }, {"ttl is -2"}));
  EXPECT_TRUE(refused([&] { agent_.receive("req", span_, {}); }, {"sources is 0"}));
  EXPECT_TRUE(
      refused([&] { agent_.receive("req", span_, {address, address}); }, {address, "twice"}));
  EXPECT_TRUE(refused([&] { agent_.receive("req", span_, {"127.0.0.1"}); }, {"host:port"}));
  EXPECT_TRUE(refused([&] { agent_.decline("req", itself_, 0); }, {"receivers is 0"}));
  agent_.send("req", span_);
  EXPECT_TRUE(refused([&] { agent_.send("req", span_); }, {"'req'", "single-use"}));
  agent_.close();
  EXPECT_TRUE(refused([&] { agent_.send("later", span_); }, {"closed"}));
}

TEST_F(OneAgent, ItCanReceiveFromItself) {
  Rank destination({.seed = 1});
  EXPECT_EQ(move(agent_, rank_, agent_, destination, {.tokens = kTokens}).bytes, span_.bytes());
}

TEST_F(OneAgent, AnyLoopbackAddressWorks) {
  Rank destination({.seed = 1});
  Agent sender({.listen = "127.0.1.1", .path = Path::staged});
  EXPECT_EQ(move(sender, rank_, agent_, destination, {.tokens = kTokens}).bytes, span_.bytes());
}

bool has_ipv6_loopback() {
  const detail::UniqueFd probe(socket(AF_INET6, SOCK_STREAM, 0));
  sockaddr_in6 address{};
  address.sin6_family = AF_INET6;
  address.sin6_addr = in6addr_loopback;
  return bind(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

TEST_F(OneAgent, Ipv6AndIpv4ReachEachOther) {
  if (!has_ipv6_loopback()) GTEST_SKIP() << "there is no IPv6";
  const AgentOptions options{.listen = "::1", .path = Path::staged, .transport = "tcp"};
  Rank destination({.seed = 1});
  Agent sender(options);
  Agent receiver(options);
  EXPECT_EQ(move(sender, rank_, receiver, destination, {.tokens = kTokens}).bytes, span_.bytes());
  move(agent_, rank_, receiver, destination, {.tokens = kTokens, .content = 2});
  move(sender, rank_, agent_, destination, {.tokens = kTokens, .content = 3});
}

TEST_F(OneAgent, AnExpiredWaitCancelsAndDrains) {
  const Handle got = agent_.receive("never", span_, itself_);
  EXPECT_FALSE(got.done_within(Seconds(0.01)));
  EXPECT_TRUE(is_error(error_of([&] { got.wait(Seconds(0.01)); }), ErrorCode::timeout,
                       {"'never'", agent_.address()}));
  EXPECT_TRUE(got.done());
}

TEST_F(OneAgent, TimersRunWithoutTheCaller) {
  const Handle sent = agent_.send("unread", span_, {.ttl = Seconds(0.02)});
  ASSERT_TRUE(eventually([&] { return sent.done(); }));
  EXPECT_TRUE(is_error(sent.error(), ErrorCode::timeout, {"'unread'", "ttl"}));
}

TEST_F(OneAgent, ADeclineGetsThroughThoughItsAgentClosesAtOnce) {
  const Handle sent = agent_.send("req", span_);
  Agent(staged()).decline("req", itself_);
  EXPECT_TRUE(no_error(wait_for_error(sent)));
}

TEST_F(OneAgent, APeerWithAnotherSecretGetsAMismatch) {
  const Rank destination({.seed = 1});
  const Handle sent = agent_.send("req", span_);
  Agent stranger({.secret = "other", .transport = "tcp"});
  const Handle got = stranger.receive("req", destination.span({.tokens = kTokens}), itself_);
  EXPECT_TRUE(is_error(wait_for_error(got), ErrorCode::mismatch, {"secrets differ"}));
  EXPECT_FALSE(sent.done());
}

}  // namespace
}  // namespace kvferry::test
