#pragma once

#include <cstdint>
#include <iosfwd>

#include "runtime/divider.hpp"

namespace kvferry::detail::topk {

/// The scores that a thread holds in registers.
constexpr std::uint32_t kScoresPerThread = 16;
/// A histogram bin with at most this many scores is ranked pair by pair.
constexpr std::uint32_t kMaxPairwise = 128;

/// What the router knows of a GPU, or of a partition of one.
struct GpuCaps {
  std::uint32_t sm_count = 0;
  std::uint32_t largest_cluster = 1;  ///< 1 where there are no clusters.
  std::uint32_t shared_bytes = 0;     ///< The most that a block can have.
  bool overlaps = false;  ///< A kernel can be set up while the one before it still runs.
};

struct ProblemShape {
  std::uint32_t rows = 0;
  std::uint32_t width = 0;
  std::uint32_t k = 0;
};

/// Every route takes a row that is short enough from registers, whatever the width.
struct KernelRoute {
  enum class Kind : std::uint8_t { registers, stream, cluster };

  Kind kind = Kind::stream;
  std::uint32_t threads = 0;
  std::uint32_t cluster = 1;  ///< The blocks that share a row.
  bool overlap = false;

  bool operator==(const KernelRoute&) const = default;
};

/// Where things lie in a block's shared memory, in bytes. It starts with the histogram.
struct SharedLayout {
  static constexpr std::uint32_t kScalarBytes = 640;

  std::uint32_t indices;  ///< Of a long row's candidates.
  std::uint32_t scores;   ///< Of those too; once they are in registers, of the shortlist.
  std::uint32_t slots;    ///< Of the shortlist.
  std::uint32_t chosen;   ///< The winners' indices, where they are sorted or mapped.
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

/// The longest row for which one vector a thread is sample enough: its candidates are sure to fit.
std::uint32_t longest_for_small_sample(std::uint32_t threads, std::uint32_t k);

std::uint32_t shared_bytes(const KernelRoute& route, const ProblemShape& shape);

/// Whether the route gives right results for the shape, and can be launched on the chip.
bool can_run(const KernelRoute& route, const ProblemShape& shape, const GpuCaps& caps);

KernelRoute choose_route(const ProblemShape& shape, const GpuCaps& caps);

std::ostream& operator<<(std::ostream& out, const KernelRoute& route);

}  // namespace kvferry::detail::topk
