// Random source and destination layouts, for tests that compare a move with the oracle.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "support/rank.hpp"

namespace kvferry::test {

/// Source ranks that together hold one request, and a destination rank that expects its part of the
/// request.
struct Scenario {
  static constexpr std::size_t kMaxSources = 8;

  std::deque<Rank> ranks;
  std::vector<Span> sources;
  Rank destination;
  Span target;
};

/// A random model in two random parallel layouts, with irregular strides. Every seed gives a valid
/// scenario. If `page_tokens` is given, it must be a multiple of 4, and the sources hold whole
/// pages from token 0 on.
Scenario random_scenario(std::uint64_t seed, Device from, Device to, std::int64_t page_tokens = 0);

/// The same, with most planes in bf16 that packs: always, mostly or never, depending on the seed. A
/// head of such a plane is whole tiles in 16 rows.
Scenario random_bf16_scenario(std::uint64_t seed, Device from, Device to,
                              std::int64_t page_tokens = 0);

}  // namespace kvferry::test
