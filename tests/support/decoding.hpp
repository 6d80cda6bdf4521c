// Random decode steps on a hot cache, beside an oracle that indexes the host cache directly.
#pragma once

#include <cstdint>
#include <string>

#include "kvferry/device.hpp"
#include "sparse/hot_rows.hpp"

namespace kvferry::test {

struct DecodingCase {
  std::uint64_t seed = 0;  ///< Of the layouts and the steps.
  std::int64_t slots = 24;
  std::int64_t k = 8;
  std::int64_t next_n = 2;
  std::int64_t seats = 3;
  int steps = 40;
};

DecodingCase random_decoding_case(std::uint64_t seed);

/// Empty if after each call all memory, every result and every counter is right, and no row was
/// evicted before an older one.
std::string check_decoding(const DecodingCase& test_case, Device device,
                           std::optional<detail::sparse::Backend> backend = {});

}  // namespace kvferry::test
