#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "support/rank.hpp"

namespace kvferry::test {

/// Ranks that hold one request between them, and one that expects its part of it.
struct Scenario {
  static constexpr std::size_t kMostSources = 8;

  std::deque<Rank> ranks;
  std::vector<Span> sources;
  Rank destination;
  Span target;
};

/// A random model in two random parallel layouts, with irregular strides. It is always valid.
/// With `page_tokens`, a multiple of 4, the sources hold whole pages from the first on.
Scenario random_scenario(std::uint64_t seed, Device from, Device to, std::int64_t page_tokens = 0);

}  // namespace kvferry::test
