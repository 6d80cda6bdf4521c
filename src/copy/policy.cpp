#include "copy/policy.hpp"

#include <algorithm>
#include <limits>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

std::uint64_t dma_bytes(const CopyPolicy& policy, Direction direction) {
  return static_cast<std::uint64_t>(direction == Direction::to_gpu ? policy.dma_bytes_to_gpu
                                                                   : policy.dma_bytes_to_host);
}

}  // namespace

void validate(const CopyPolicy& policy) {
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  require(policy.engine <= Engine::dma, "the engine is unknown");
  require_within(policy.dma_bytes_to_gpu, 1, kMost, "dma_bytes_to_gpu");
  require_within(policy.dma_bytes_to_host, 1, kMost, "dma_bytes_to_host");
  require_within(policy.max_sms, 1, 1 << 16, "max_sms");
}

// DMA costs a fixed time for each fragment, so their mean size decides, however they vary.
std::uint64_t most_dma_fragments(const CopyPolicy& policy, Direction direction,
                                 std::uint64_t bytes) {
  return std::max<std::uint64_t>(1, bytes / dma_bytes(policy, direction));
}

Choice choose_engine(const CopyPolicy& policy, Direction direction, std::uint64_t fragments,
                     std::uint64_t bytes) {
  if (policy.engine != Engine::automatic) {
    return {.engine = policy.engine, .reason = "the policy asks for it"};
  }
  if (fragments == 1) return {.engine = Engine::dma, .reason = "it is one fragment"};
  const bool large = fragments <= most_dma_fragments(policy, direction, bytes);
  std::string reason = direction == Direction::to_gpu ? "fragments to the GPU average "
                                                      : "fragments to the host average ";
  reason += large ? "at least " : "under ";
  reason += std::to_string(dma_bytes(policy, direction)) + " B";
  return {.engine = large ? Engine::dma : Engine::kernel, .reason = std::move(reason)};
}

void note_engine(Stats& stats, std::string_view engine, std::string_view reason) {
  stats.engine = stats.engine.empty() || stats.engine == engine ? engine : "mixed";
  note_reason(stats, reason);
}

void note_reason(Stats& stats, std::string_view reason) {
  if (stats.reason.find(reason) != std::string::npos) return;
  if (!stats.reason.empty()) stats.reason += "; ";
  stats.reason += reason;
}

void note_engine(Stats& stats, const Choice& choice) {
  note_engine(stats, choice.engine == Engine::dma ? "dma" : "kernel", choice.reason);
}

}  // namespace kvferry::detail
