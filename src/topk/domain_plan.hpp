#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "topk/route.hpp"

namespace kvferry::detail::topk {

/// The rows that one partition selects.
struct DomainShare {
  std::uint32_t first_row = 0;
  std::uint32_t rows = 0;
};

/// Shares out whole requests, of `next_n` rows each, in proportion to the partitions' SMs. Returns
/// a share for each partition, which may be empty; or none, if the whole GPU should do the work.
std::vector<DomainShare> plan_domains(const ProblemShape& shape, std::uint32_t next_n,
                                      std::span<const GpuCaps> partitions, std::int64_t min_scores);

}  // namespace kvferry::detail::topk
