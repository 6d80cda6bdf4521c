#include "topk/route.hpp"

#include <algorithm>
#include <bit>
#include <ostream>

#include "runtime/require.hpp"
#include "topk/sample.hpp"

namespace kvferry::detail::topk {
namespace {

using Kind = KernelRoute::Kind;

// With more rows than SMs, smaller blocks are faster, because one block reads while another
// selects.

bool medium_block_has_room(const ProblemShape& shape) {
  return 4 * shape.k <= kScoresPerThread * kMediumBlock;
}

KernelRoute for_short_rows(const ProblemShape& shape, const GpuCaps& caps) {
  const std::uint32_t needed =
      std::bit_ceil((shape.width + kScoresPerThread - 1) / kScoresPerThread);
  if (needed == kLargeBlock && shape.rows > caps.sm_count && medium_block_has_room(shape)) {
    return {.kind = Kind::stream, .threads = kMediumBlock};
  }
  const std::uint32_t least = shape.rows <= 2 * caps.sm_count ? kMediumBlock : kSmallBlock;
  return {.kind = Kind::registers, .threads = std::max(least, needed)};
}

/// A hardware group has about 16 SMs, so a size between 8 and 16 would leave many of them idle.
std::uint32_t cluster_of_at_most(std::uint32_t blocks) {
  return blocks >= 8 ? std::bit_floor(blocks) : std::max(1U, blocks / 2 * 2);
}

KernelRoute for_long_rows(const ProblemShape& shape, const GpuCaps& caps) {
  // A cluster needs SMs of one hardware group, so only clusters of 2 can fill the GPU and all be
  // resident at once.
  const std::uint32_t rows = std::max(1U, shape.rows);
  const std::uint32_t usable_sms = caps.sm_count * 3 / 4;
  const std::uint32_t spare_sms = std::max(std::min(caps.sm_count / rows, 2U), usable_sms / rows);
  // This many medium blocks are faster than fewer, even if they must share SMs in pairs.
  constexpr std::uint32_t kGoodCluster = 6;
  const bool may_share = medium_block_has_room(shape) && kGoodCluster <= 2 * usable_sms / rows;
  const std::uint32_t blocks = std::max(spare_sms, may_share ? kGoodCluster : 1);
  // A shorter slice would not repay a further block's part in the exchanges.
  constexpr std::uint32_t kShortestSlice = 4096;
  const std::uint32_t slices = (shape.width + kShortestSlice - 1) / kShortestSlice;
  const std::uint32_t limit =
      caps.clusters.of(medium_block_has_room(shape) ? kMediumBlock : kLargeBlock);
  const std::uint32_t cluster = cluster_of_at_most(std::min({limit, blocks, slices}));
  // Large blocks pay if only they let the row fit in registers, or if each reads for long.
  const std::uint32_t per_thread = (shape.width - 1) / (cluster * kMediumBlock) + 1;
  const bool only_large_fit = per_thread > kScoresPerThread && per_thread <= 2 * kScoresPerThread;
  const bool large_pays = only_large_fit || per_thread >= 8 * kScoresPerThread;
  const bool wants_large_block = cluster <= spare_sms && (cluster == 1 || large_pays);
  return {
      .kind = cluster == 1 ? Kind::stream : Kind::cluster,
      .threads = wants_large_block || !medium_block_has_room(shape) ? kLargeBlock : kMediumBlock,
      .cluster = cluster};
}

}  // namespace

// Solves rank + 4 sqrt(rank) = capacity for the sampled fraction of the row, by iterating from
// above. A row's candidates then fit in all but about one case in 10,000.
std::uint32_t longest_for_small_sample(std::uint32_t threads, std::uint32_t k) {
  const auto capacity = static_cast<float>(kScoresPerThread * threads);
  float share = 1.0F / 64;
  for (int round = 0; round < 6; ++round) {
    const float rank = safe_rank(static_cast<float>(k) * share);
    share = (rank + 4 * fast_sqrt(rank)) / capacity;
  }
  return static_cast<std::uint32_t>(static_cast<float>(4 * threads) / share);
}

std::uint32_t shared_bytes(const KernelRoute& route, const ProblemShape& shape) {
  return std::max(SharedLayout::of(route.threads, route.kind != Kind::registers, shape.k).bytes,
                  SharedLayout::kSplitBytes + 4 * shape.k);
}

bool can_run(const KernelRoute& route, const ProblemShape& shape, const GpuCaps& caps) {
  const bool in_registers = route.kind == Kind::registers;
  const bool built = route.threads == kMediumBlock || route.threads == kLargeBlock ||
                     (route.threads == kSmallBlock && in_registers);
  return built && shared_bytes(route, shape) <= caps.shared_bytes &&
         (!in_registers || shape.width <= kScoresPerThread * route.threads) &&
         (route.kind == Kind::cluster) == (route.cluster > 1) &&
         (route.cluster == 1 || route.cluster % 2 == 0) &&
         route.cluster <= caps.clusters.of(route.threads);
}

std::vector<KernelRoute> possible_routes(const ProblemShape& shape, const GpuCaps& caps) {
  std::vector<KernelRoute> routes;
  for (const std::uint32_t threads : {kSmallBlock, kMediumBlock, kLargeBlock}) {
    routes.push_back({.kind = Kind::registers, .threads = threads});
    routes.push_back({.kind = Kind::stream, .threads = threads});
    for (std::uint32_t blocks = 2; blocks <= caps.clusters.of(threads); blocks += 2)
      routes.push_back({.kind = Kind::cluster, .threads = threads, .cluster = blocks});
  }
  std::erase_if(routes, [&](const KernelRoute& route) { return !can_run(route, shape, caps); });
  return routes;
}

KernelRoute choose_route(const ProblemShape& shape, const GpuCaps& caps) {
  const KernelRoute if_long = for_long_rows(shape, caps);
  // A row that one large block would hold is still faster in a cluster of medium ones.
  const bool has_medium_cluster = if_long.cluster > 1 && if_long.threads == kMediumBlock;
  const std::uint32_t longest_short =
      kScoresPerThread * (has_medium_cluster ? kMediumBlock : kLargeBlock);
  KernelRoute route = shape.width <= longest_short ? for_short_rows(shape, caps) : if_long;
  if (!can_run(route, shape, caps)) route.threads = kMediumBlock;
  if (!can_run(route, shape, caps)) {
    fail(ErrorCode::system, "k is ", shape.k, ", which needs ", shared_bytes(route, shape),
         " B of shared memory; this GPU has ", caps.shared_bytes, " B");
  }
  route.overlap = caps.overlaps;
  return route;
}

std::ostream& operator<<(std::ostream& out, const KernelRoute& route) {
  if (route.kind == Kind::cluster)
    return out << "cluster " << route.cluster << 'x' << route.threads;
  return out << (route.kind == Kind::stream ? "stream " : "registers ") << route.threads;
}

}  // namespace kvferry::detail::topk
