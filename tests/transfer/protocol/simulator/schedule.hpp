#pragma once

#include <cstdint>

namespace kvferry::test {

/// Totals over the schedules that have run, so that a simulator that exercises nothing is noticed.
struct SimulationTotals {
  std::uint64_t steps = 0;
  std::uint64_t faults = 0;
  std::uint64_t succeeded = 0;  ///< Counts receives, as does `failed`.
  std::uint64_t failed = 0;
};

/// Drives three real protocols through the requests and faults that `seed` generates. Throws if a
/// guarantee of docs/failures.md is broken.
void run_schedule(std::uint64_t seed, SimulationTotals& totals);

}  // namespace kvferry::test
