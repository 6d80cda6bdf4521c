// Runs a cluster's threads on the CPU, one at a time. A warp runs until it has to wait, and warps
// are scheduled in random order, which exposes missing barriers. Under ThreadSanitizer, two
// accesses that no block or cluster barrier orders are reported as a race under any schedule.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace kvferry::test::emulator {

struct Cluster {
  std::uint32_t number = 0;
  std::uint32_t blocks = 1;
  std::uint32_t threads = 0;
  std::size_t shared_bytes = 0;
  std::span<const std::byte> readable{};  ///< The only memory that `__ldg` may read.
};

/// Throws if the threads deadlock, read outside `readable`, write past their shared memory, or send
/// mail that no block waits for.
void run(const Cluster& cluster, const std::function<void()>& thread);

// These functions apply to the emulated thread that is running.

const Cluster& cluster();
std::uint32_t block();
std::uint32_t thread();
std::byte* shared(std::uint32_t of_block);
void check_read(const void* address, std::size_t bytes);

/// Waits for the whole warp, and returns the value of each lane.
const std::array<std::uint32_t, 32>& exchange(std::uint32_t value);
/// Unlike `exchange`, it also orders the lanes' accesses to memory.
void sync_warp();
void sync_block();
void arrive_at_cluster(bool publishes);
void wait_for_cluster();

// A mailbox is named by its address in some block's shared memory.
void open_mailbox(const void* mailbox);
void expect_mail(const void* mailbox, std::uint32_t bytes);
void deliver_mail(const void* mailbox, std::uint32_t bytes);
void wait_for_mail(const void* mailbox, std::uint32_t round);

}  // namespace kvferry::test::emulator
