#include "copy/policy.hpp"

#include <algorithm>
#include <limits>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

std::uint64_t dma_bytes(const CopyPolicy& policy, CopyDirection direction) {
  return static_cast<std::uint64_t>(direction == CopyDirection::to_gpu ? policy.dma_bytes_to_gpu
                                                                       : policy.dma_bytes_to_host);
}

}  // namespace

void validate(const CopyPolicy& policy) {
  constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
  require(policy.method <= CopyMethod::dma, "the method is unknown");
  require_within(policy.dma_bytes_to_gpu, 1, kNoLimit, "dma_bytes_to_gpu");
  require_within(policy.dma_bytes_to_host, 1, kNoLimit, "dma_bytes_to_host");
  require_within(policy.max_sms, 1, 1 << 16, "max_sms");
  require_within(max_sms(policy, CopyDirection::to_host), 1, 1 << 16, "max_sms_to_host");
}

int max_sms(const CopyPolicy& policy, CopyDirection direction) {
  return direction == CopyDirection::to_host ? policy.max_sms_to_host.value_or(policy.max_sms)
                                             : policy.max_sms;
}

// DMA has a fixed cost for each fragment, so only the mean size matters, not the distribution.
std::uint64_t max_dma_fragments(const CopyPolicy& policy, CopyDirection direction,
                                std::uint64_t bytes) {
  return std::max<std::uint64_t>(1, bytes / dma_bytes(policy, direction));
}

MethodChoice choose_method(const CopyPolicy& policy, CopyDirection direction,
                           std::uint64_t fragments, std::uint64_t bytes) {
  if (policy.method != CopyMethod::automatic) {
    return {.method = policy.method, .reason = "the policy asks for it"};
  }
  if (fragments == 1) return {.method = CopyMethod::dma, .reason = "it is one fragment"};
  const bool large = fragments <= max_dma_fragments(policy, direction, bytes);
  std::string reason = direction == CopyDirection::to_gpu ? "fragments to the GPU average "
                                                          : "fragments to the host average ";
  reason += large ? "at least " : "under ";
  reason += std::to_string(dma_bytes(policy, direction)) + " B";
  return {.method = large ? CopyMethod::dma : CopyMethod::kernel, .reason = std::move(reason)};
}

void note_method(Stats& stats, std::string_view method, std::string_view reason) {
  stats.method = stats.method.empty() || stats.method == method ? method : "mixed";
  note_reason(stats, reason);
}

void note_reason(Stats& stats, std::string_view reason) {
  if (stats.reason.find(reason) != std::string::npos) return;
  if (!stats.reason.empty()) stats.reason += "; ";
  stats.reason += reason;
}

void note_method(Stats& stats, const MethodChoice& choice) {
  note_method(stats, choice.method == CopyMethod::dma ? "dma" : "kernel", choice.reason);
}

}  // namespace kvferry::detail
