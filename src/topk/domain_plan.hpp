// Divides a top-k's rows among the partitions of a GPU. Pure.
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

/// Divides whole requests, of `next_n` rows each, in proportion to the partitions' SM counts.
/// Returns a possibly empty share for each partition, or no shares if the whole GPU should run the
/// call.
std::vector<DomainShare> plan_domains(const ProblemShape& shape, std::uint32_t next_n,
                                      std::span<const GpuCaps> partitions, std::int64_t min_scores);

}  // namespace kvferry::detail::topk
