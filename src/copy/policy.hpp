// Chooses between the kernel and DMA for a copy between pinned host memory and a GPU. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kvferry/copy.hpp"

namespace kvferry::detail {

/// Pageable memory passes through a pinned buffer of this size.
constexpr std::uint64_t kBounceBytes = 16U << 20U;
constexpr std::string_view kPageableReason = "the host memory is not pinned";

enum class CopyDirection : std::uint8_t { to_gpu, to_host };

struct MethodChoice {
  CopyMethod method = CopyMethod::kernel;
  std::string reason;
};

void validate(const CopyPolicy& policy);

int max_sms(const CopyPolicy& policy, CopyDirection direction);

/// The most fragments that `bytes` may be split into for an automatic policy to choose DMA.
std::uint64_t max_dma_fragments(const CopyPolicy& policy, CopyDirection direction,
                                std::uint64_t bytes);
MethodChoice choose_method(const CopyPolicy& policy, CopyDirection direction,
                           std::uint64_t fragments, std::uint64_t bytes);

/// Record a method and its reason in `stats`. Different methods in one copy show as "mixed".
void note_method(Stats& stats, std::string_view method, std::string_view reason);
void note_method(Stats& stats, const MethodChoice& choice);
void note_reason(Stats& stats, std::string_view reason);

}  // namespace kvferry::detail
