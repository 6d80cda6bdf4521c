#include "topk/domain_plan.hpp"

#include <algorithm>

namespace kvferry::detail::topk {

std::vector<DomainShare> plan_domains(const ProblemShape& shape, std::uint32_t next_n,
                                      std::span<const GpuCaps> partitions,
                                      std::int64_t min_scores) {
  const std::uint64_t requests = shape.rows / next_n;
  if (requests < 2 || std::int64_t{shape.rows} * shape.width < min_scores) return {};
  std::uint64_t total = 0;
  for (const GpuCaps& partition : partitions) total += partition.sm_count;
  if (total == 0) return {};

  // Each boundary is rounded on its own, so no share is off by as much as one request.
  std::vector<DomainShare> shares;
  std::uint64_t sms = 0;
  std::uint32_t start = 0;
  for (const GpuCaps& partition : partitions) {
    sms += partition.sm_count;
    const auto stop = static_cast<std::uint32_t>((requests * sms + total / 2) / total * next_n);
    shares.push_back({.first_row = start, .rows = stop - start});
    start = stop;
  }
  // Giving all the work to one partition would only be slower than using the whole GPU.
  if (std::ranges::find(shares, shape.rows, &DomainShare::rows) != shares.end()) shares.clear();
  return shares;
}

}  // namespace kvferry::detail::topk
