#pragma once

#include <cstdint>

namespace kvferry::test {

/// What happened in some schedules, so that a simulator that tries nothing is noticed.
struct Census {
  std::uint64_t steps = 0;
  std::uint64_t mishaps = 0;
  std::uint64_t succeeded = 0;  ///< Receives.
  std::uint64_t failed = 0;
};

/// Drives three real protocols through the requests and mishaps that `seed` stands for. Throws if
/// they break a rule.
void run_schedule(std::uint64_t seed, Census& census);

}  // namespace kvferry::test
