#include "fibers.hpp"

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "races.hpp"
#include "support/random.hpp"

namespace kvferry::test::emulator {
namespace {

constexpr std::size_t kStackBytes = 16U << 10U;
constexpr std::size_t kGuardBytes = 4096;
constexpr std::byte kJunk{0x5B};

struct Barrier {
  std::uint32_t arrived = 0;
  std::uint32_t round = 0;
  /// Indexed by the round's parity, because a thread may arrive again before another has left.
  std::array<std::uint64_t, 2> tokens{};

  /// Returns the round that the caller is part of.
  std::uint32_t arrive(std::uint32_t of, bool publishes) {
    if (publishes) races::release(&tokens.at(round % 2));
    if (++arrived < of) return round;
    arrived = 0;
    return round++;
  }
};

struct Fiber {
  ucontext_t context{};
  void* tsan_fiber = nullptr;
  const Barrier* barrier = nullptr;
  std::uint32_t round = 0;
  std::uint32_t cluster_round = 0;
  bool done = false;

  [[nodiscard]] bool can_run() const {
    return !done && (barrier == nullptr || barrier->round != round);
  }
};

struct Warp {
  Barrier barrier;
  std::array<std::array<std::uint32_t, 32>, 2> values{};  ///< Indexed by the round's parity.
};

struct Mailbox {
  const void* address = nullptr;
  Barrier rounds;
  std::int64_t bytes_due = 0;
  bool expects = false;
  std::uint32_t rounds_awaited = 0;

  void end_round_if_complete() {
    if (!expects || bytes_due != 0) return;
    expects = false;
    rounds.arrive(1, false);
  }
};

struct Machine {
  Cluster cluster;
  std::function<void()> body;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::vector<Barrier> blocks;
  Barrier cluster_barrier;
  /// Of a fixed size, since ThreadSanitizer would see a race in an allocation.
  std::array<Mailbox, 64> mailboxes;
  std::size_t open_mailboxes = 0;
  bool stray_mail = false;
  std::vector<std::vector<std::byte>> shared;
  std::vector<std::byte> stacks;
  ucontext_t scheduler{};
  void* tsan_scheduler = nullptr;
  std::uint64_t launched = 0;
  std::uint64_t finished = 0;
  std::uint32_t current = 0;
  bool stray_read = false;
  Random random{1};
};

Machine& machine() {
  static Machine one;
  return one;
}

void wait(const Barrier& barrier, std::uint32_t round) {
  Fiber& fiber = machine().fibers[machine().current];
  fiber.barrier = &barrier;
  fiber.round = round;
  if (fiber.can_run()) return;
  races::switch_to(machine().tsan_scheduler);
  swapcontext(&fiber.context, &machine().scheduler);
}

/// Waits, and then acquires the writes that the other threads published at the barrier.
void wait_and_acquire(Barrier& barrier, std::uint32_t round) {
  wait(barrier, round);
  races::acquire(&barrier.tokens.at(round % 2));
}

Mailbox& mailbox_at(const void* address) {
  Machine& m = machine();
  for (std::size_t i = 0; i < m.open_mailboxes; ++i) {
    if (m.mailboxes.at(i).address == address) return m.mailboxes.at(i);
  }
  m.stray_mail = true;
  return m.mailboxes.back();
}

void enter() {
  Machine& m = machine();
  races::acquire(&m.launched);
  m.body();
  m.fibers[m.current].done = true;
  races::release(&m.finished);
  races::switch_to(m.tsan_scheduler);
}

void start(std::size_t number) {
  Fiber& fiber = machine().fibers[number];
  fiber.tsan_fiber = races::thread(number);
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = &machine().stacks[number * kStackBytes];
  fiber.context.uc_stack.ss_size = kStackBytes;
  fiber.context.uc_link = &machine().scheduler;
  makecontext(&fiber.context, enter, 0);
}

/// Returns whether any of the warp's threads could run.
[[gnu::noinline]] bool step(std::uint32_t warp) {
  Machine& m = machine();
  const std::span<Fiber> lanes = std::span(m.fibers).subspan(std::size_t{32} * warp, 32);
  if (std::ranges::none_of(lanes, &Fiber::can_run)) return false;
  for (m.current = 32 * warp; m.current < 32 * warp + 32; ++m.current) {
    Fiber& fiber = m.fibers[m.current];
    if (!fiber.can_run()) continue;
    races::switch_to(fiber.tsan_fiber);
    swapcontext(&m.scheduler, &fiber.context);
  }
  return true;
}

}  // namespace

void run(const Cluster& cluster, const std::function<void()>& thread) {
  Machine& m = machine();
  const std::size_t count = std::size_t{cluster.blocks} * cluster.threads;
  m.cluster = cluster;
  m.body = thread;
  m.fibers.assign(count, {});
  m.warps.assign(count / 32, {});
  m.blocks.assign(cluster.blocks, {});
  m.cluster_barrier = {};
  m.mailboxes = {};
  m.open_mailboxes = 0;
  m.stray_mail = false;
  m.shared.assign(cluster.blocks, std::vector(cluster.shared_bytes + kGuardBytes, kJunk));
  m.stacks.resize(std::max(m.stacks.size(), count * kStackBytes));
  m.stray_read = false;
  for (std::size_t i = 0; i < count; ++i) start(i);
  m.tsan_scheduler = races::current();
  races::release(&m.launched);

  std::vector<std::uint32_t> order(m.warps.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool moved = true; std::exchange(moved, false);) {
    m.random.shuffle(order);
    for (const std::uint32_t warp : order) {
      while (step(warp)) moved = true;
    }
  }
  races::acquire(&m.finished);
  if (!std::ranges::all_of(m.fibers, &Fiber::done) || m.cluster_barrier.arrived != 0) {
    throw std::logic_error("some threads never reach a barrier");
  }
  const auto is_unread = [](const Mailbox& mailbox) {
    return mailbox.bytes_due != 0 || mailbox.rounds_awaited != mailbox.rounds.round;
  };
  if (m.stray_mail || std::ranges::any_of(m.mailboxes, is_unread))
    throw std::logic_error("mail was sent to a block that does not wait for it");
  if (m.stray_read) throw std::logic_error("a load is outside the row, or not aligned");
  for (const std::vector<std::byte>& memory : m.shared) {
    if (std::cmp_not_equal(std::ranges::count(std::span(memory).last(kGuardBytes), kJunk),
                           kGuardBytes)) {
      throw std::logic_error("a store is past the end of shared memory");
    }
  }
}

const Cluster& cluster() { return machine().cluster; }
std::uint32_t block() { return machine().current / std::max(1U, cluster().threads); }
std::uint32_t thread() { return machine().current - block() * cluster().threads; }
std::byte* shared(std::uint32_t of_block) { return machine().shared[of_block].data(); }

void check_read(const void* address, std::size_t bytes) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  const auto first = reinterpret_cast<std::uintptr_t>(cluster().readable.data());
  machine().stray_read |=
      at % bytes != 0 || at < first || at + bytes > first + cluster().readable.size();
}

const std::array<std::uint32_t, 32>& exchange(std::uint32_t value) {
  Warp& warp = machine().warps[machine().current / 32];
  auto& values = warp.values.at(warp.barrier.round % 2);
  values.at(thread() % 32) = value;
  wait(warp.barrier, warp.barrier.arrive(32, false));
  return values;
}

void sync_warp() {
  Barrier& barrier = machine().warps[machine().current / 32].barrier;
  wait_and_acquire(barrier, barrier.arrive(32, true));
}

void sync_block() {
  Barrier& barrier = machine().blocks[block()];
  wait_and_acquire(barrier, barrier.arrive(cluster().threads, true));
}

void arrive_at_cluster(bool publishes) {
  Machine& m = machine();
  m.fibers[m.current].cluster_round =
      m.cluster_barrier.arrive(cluster().blocks * cluster().threads, publishes);
}

void wait_for_cluster() {
  wait_and_acquire(machine().cluster_barrier, machine().fibers[machine().current].cluster_round);
}

void open_mailbox(const void* mailbox) {
  machine().mailboxes.at(machine().open_mailboxes++).address = mailbox;
}

void expect_mail(const void* mailbox, std::uint32_t bytes) {
  Mailbox& own = mailbox_at(mailbox);
  own.bytes_due += bytes;
  own.expects = true;
  own.end_round_if_complete();
}

void deliver_mail(const void* mailbox, std::uint32_t bytes) {
  Mailbox& theirs = mailbox_at(mailbox);
  races::release(&theirs.rounds.tokens.at(theirs.rounds.round % 2));
  theirs.bytes_due -= bytes;
  theirs.end_round_if_complete();
}

void wait_for_mail(const void* mailbox, std::uint32_t round) {
  Mailbox& own = mailbox_at(mailbox);
  own.rounds_awaited = round + 1;
  wait_and_acquire(own.rounds, round);
}

}  // namespace kvferry::test::emulator
