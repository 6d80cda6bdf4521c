// Calls all of an agent's interface from several threads at once, mainly for ThreadSanitizer.
#include <atomic>
#include <deque>
#include <thread>

#include "kvferry/agent.hpp"
#include "kvferry/completions.hpp"
#include "support/checks.hpp"
#include "support/rank.hpp"

namespace kvferry::test {
namespace {

constexpr std::int64_t kTokenCount = 24;
constexpr std::uint64_t kThreads = 3;
constexpr std::uint64_t kRounds = 100;

/// One engine thread's requests, a third of them cancelled.
void serve(Agent& sender, Agent& receiver, std::uint64_t seed, const Completions& completions) {
  Random random(seed);
  for (std::uint64_t round = 0; round < kRounds; ++round) {
    Rank source(bulky(1, kTokenCount));
    Rank destination(bulky(2, kTokenCount));
    const Request request{.tokens = range(0, kTokenCount), .content = seed * kRounds + round};
    const std::string key = std::to_string(request.content);
    const Handle got = receiver.receive(key, destination.expect(request), {sender.address()});
    const Handle sent = sender.send(key, source.hold(request), {.ready = false});
    completions.add(got, request.content);
    sent.ready({.layers = {{0}}});
    const bool cancelled = random.one_in(3);
    if (cancelled) (random.one_in(2) ? sent : got).cancel();
    sent.ready({.meta = key});
    ASSERT_TRUE(got.done_within(kPatience) && sent.done_within(kPatience));
    if (cancelled && got.error()) continue;
    EXPECT_TRUE(no_error(got.error()));
    EXPECT_EQ(destination.difference(), "");
    EXPECT_EQ(got.meta(), key);
  }
}

TEST(AgentThreads, ShareTwoAgentsAndOneQueueOfCompletions) {
  for (const Path path : {Path::staged, Path::direct}) {
    std::atomic<int> lines = 0;
    const AgentOptions options{.path = path,
                               .transport = "tcp",
                               .arena_bytes = 64U << 10U,
                               .checksum = true,
                               .log = [&lines](LogLevel, std::string_view) { ++lines; }};
    std::deque<Agent> agents;
    while (agents.size() < 2) agents.emplace_back(options);
    const Completions completions;
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (std::uint64_t i = 0; i < kThreads; ++i)
      threads.emplace_back([&, i] { serve(agents[i % 2], agents[1 - i % 2], i, completions); });

    std::vector<int> collected(kThreads * kRounds);
    for (std::size_t count = 0; count < collected.size();) {
      const std::vector<std::uint64_t> tags = completions.collect(kPatience);
      ASSERT_FALSE(tags.empty());
      for (const std::uint64_t tag : tags) ++collected.at(tag);
      count += tags.size();
      EXPECT_NE(agents[0].metrics().find("transfers_total"), std::string::npos);
    }
    EXPECT_EQ(collected, std::vector<int>(collected.size(), 1));
    for (Agent& agent : agents) EXPECT_TRUE(agent.drain(kPatience));
    EXPECT_GT(lines, 0);
  }
}

TEST(AgentThreads, CloseRacesWithEveryCall) {
  const Rank rank(bulky(1, kTokenCount));
  const Span span = rank.span({.tokens = range(0, kTokenCount)});
  for (int round = 0; round < 10; ++round) {
    Agent agent({.transport = "tcp"});
    std::atomic<int> started = 0;
    std::vector<Handle> handles;
    std::jthread caller([&] {
      const auto refusal = error_of([&] {
        while (true) {
          const std::string key = std::to_string(started++);
          handles.push_back(agent.send(key, span, {.ready = false}));
          handles.back().ready({.tokens = range(0, 1)});
          agent.decline(key, {agent.address()});
        }
      });
      EXPECT_TRUE(is_error(refusal, ErrorCode::invalid_argument));
    });
    while (started <= 10 * round) std::this_thread::yield();
    agent.close();
    caller.join();
    for (const Handle& handle : handles) EXPECT_TRUE(handle.done());
  }
}

}  // namespace
}  // namespace kvferry::test
