// The router: chooses the top-k kernel and its launch shape from the problem and the GPU. Pure.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <vector>

#include "runtime/divider.hpp"

namespace kvferry::detail::topk {

/// The number of scores that each thread keeps in registers.
constexpr std::uint32_t kScoresPerThread = 16;
/// A histogram bin with at most this many scores is ranked by comparing all pairs.
constexpr std::uint32_t kMaxPairwise = 128;

// An SM holds one large block, two medium ones or four small ones.
constexpr std::uint32_t kSmallBlock = 256;
constexpr std::uint32_t kMediumBlock = 512;
constexpr std::uint32_t kLargeBlock = 1024;
constexpr std::uint32_t kLargestCluster = 16;

/// The most blocks that a cluster can have; 1 if the GPU has no clusters. Where a hardware group
/// has few SMs, as on an H20 or a MIG slice, it holds fewer large blocks than medium ones.
struct ClusterLimits {
  std::uint32_t medium_blocks = 1;
  std::uint32_t large_blocks = 1;

  [[nodiscard]] std::uint32_t of(std::uint32_t threads) const {
    return threads == kLargeBlock ? large_blocks : medium_blocks;
  }
};

/// What the router knows about a GPU, or about one partition of a GPU.
struct GpuCaps {
  std::uint32_t sm_count = 0;
  ClusterLimits clusters{};
  std::uint32_t shared_bytes = 0;  ///< The most shared memory that a block can have.
  bool overlaps = false;  ///< Whether a kernel can be set up while the previous kernel still runs.
};

struct ProblemShape {
  std::uint32_t rows = 0;
  std::uint32_t width = 0;
  std::uint32_t k = 0;
};

/// A kernel variant and its launch shape. Whatever the route, a row that fits in the registers of a
/// block, or of its cluster, is selected from there.
struct KernelRoute {
  enum class Kind : std::uint8_t { registers, stream, cluster };

  Kind kind = Kind::stream;
  std::uint32_t threads = 0;
  std::uint32_t cluster = 1;  ///< The number of blocks that share a row: 1, or even.
  /// Use programmatic dependent launch.
  bool overlap = false;

  bool operator==(const KernelRoute&) const = default;
};

/// Byte offsets into a block's shared memory, which starts with the histogram.
struct SharedLayout {
  static constexpr std::uint32_t kScalarBytes = 640;
  /// `SplitSelection` uses the same memory in its own way: this much, and then k indices.
  static constexpr std::uint32_t kSplitBytes = 21U << 10U;

  std::uint32_t indices;  ///< The indices of a long row's candidates.
  std::uint32_t scores;   ///< The candidates' scores; later the shortlist's.
  std::uint32_t slots;    ///< The shortlist's slots.
  std::uint32_t chosen;   ///< The winners' indices, before sorting or mapping.
  std::uint32_t bytes;

  static KVFERRY_HOST_DEVICE SharedLayout of(std::uint32_t threads, bool streams, std::uint32_t k) {
    const std::uint32_t candidate_bytes = streams ? 4 * kScoresPerThread * threads : 0;
    const std::uint32_t indices = 16 * threads + kScalarBytes;
    const std::uint32_t scores = indices + candidate_bytes;
    const std::uint32_t later_bytes = 8 * (k + kMaxPairwise) + 4 * k;
    return {.indices = indices,
            .scores = scores,
            .slots = scores + 4 * (k + kMaxPairwise),
            .chosen = scores + 8 * (k + kMaxPairwise),
            .bytes = scores + (later_bytes > candidate_bytes ? later_bytes : candidate_bytes)};
  }
};

/// The longest row for which a sample of one vector per thread is precise enough for the candidates
/// to fit.
std::uint32_t longest_for_small_sample(std::uint32_t threads, std::uint32_t k);

std::uint32_t shared_bytes(const KernelRoute& route, const ProblemShape& shape);

/// Whether the route gives correct results for the shape, and can be launched on the GPU.
bool can_run(const KernelRoute& route, const ProblemShape& shape, const GpuCaps& caps);

/// Every route that `can_run`, without overlap; for tests and tuning.
std::vector<KernelRoute> possible_routes(const ProblemShape& shape, const GpuCaps& caps);

KernelRoute choose_route(const ProblemShape& shape, const GpuCaps& caps);

std::ostream& operator<<(std::ostream& out, const KernelRoute& route);

}  // namespace kvferry::detail::topk
