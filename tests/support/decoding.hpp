// Random decode steps on a hot cache, beside an oracle that indexes the host cache directly.
#pragma once

#include <cstdint>
#include <string>

#include "kvferry/device.hpp"
#include "sparse/hot_rows.hpp"

namespace kvferry::test {

struct DecodingCase {
  std::uint64_t seed = 0;  ///< Determines the layouts and the steps.
  std::int64_t slots = 24;
  std::int64_t k = 8;
  std::int64_t next_n = 2;
  std::int64_t seats = 3;
  int steps = 40;
};

DecodingCase random_decoding_case(std::uint64_t seed);

/// Runs the case and returns the first error, or nothing. After each call, all memory, results and
/// counters must be correct, and no row may have been evicted before an older one.
std::string check_decoding(const DecodingCase& test_case, Device device,
                           std::optional<detail::sparse::Backend> backend = {});

}  // namespace kvferry::test
