#include "topk/route.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ostream>

#include "runtime/require.hpp"
#include "topk/sample.hpp"

namespace kvferry::detail::topk {
namespace {

using Kind = Route::Kind;

constexpr std::uint32_t kSmallBlock = 256;
constexpr std::uint32_t kMediumBlock = 512;
constexpr std::uint32_t kLargeBlock = 1024;

}  // namespace

// Solves rank + 4 sqrt(rank) = room for the share of the row that is sampled, by iteration from
// above; a row's candidates then fit in all but about one case in 10,000.
std::uint32_t longest_for_small_sample(std::uint32_t threads, std::uint32_t k) {
  const auto room = static_cast<float>(kHeld * threads);
  float share = 1.0F / 64;
  for (int round = 0; round < 6; ++round) {
    const float rank = safe_rank(static_cast<float>(k) * share);
    share = (rank + 4 * rough_root(rank)) / room;
  }
  return static_cast<std::uint32_t>(static_cast<float>(4 * threads) / share);
}

std::uint32_t shared_bytes(const Route& route, const Shape& shape) {
  return SharedLayout::of(route.threads, route.kind != Kind::registers, shape.k).bytes;
}

bool can_run(const Route& route, const Shape& shape, const Chip& chip) {
  const bool in_registers = route.kind == Kind::registers;
  const bool built = route.threads == kMediumBlock || route.threads == kLargeBlock ||
                     (route.threads == kSmallBlock && in_registers);
  return built && shared_bytes(route, shape) <= chip.shared_bytes &&
         (!in_registers || shape.width <= kHeld * route.threads) &&
         (route.kind == Kind::cluster) == (route.cluster > 1) &&
         route.cluster <= chip.largest_cluster;
}

static Route choose_kernel(const Shape& shape, const Chip& chip) {
  const bool few_rows = shape.rows <= chip.sm_count;
  if (shape.width <= kHeld * kLargeBlock) {
    const std::uint32_t least = few_rows ? kMediumBlock : kSmallBlock;
    return {.kind = Kind::registers,
            .threads = std::max(least, std::bit_ceil((shape.width + kHeld - 1) / kHeld))};
  }
  Route route{.kind = Kind::stream, .threads = kLargeBlock};
  const bool roomy = 4 * shape.k <= kHeld * kMediumBlock;
  if ((!few_rows && roomy) || !can_run(route, shape, chip)) route.threads = kMediumBlock;
  const std::uint32_t cluster =
      std::bit_floor(std::min({chip.largest_cluster, 8U, chip.sm_count / std::max(1U, shape.rows),
                               shape.width / (kHeld * kMediumBlock)}));
  if (cluster > 1) route = {.kind = Kind::cluster, .threads = route.threads, .cluster = cluster};
  if (!can_run(route, shape, chip)) {
    fail(ErrorCode::system, "k is ", shape.k, ", which needs ", shared_bytes(route, shape),
         " B of shared memory; this GPU has ", chip.shared_bytes, " B");
  }
  return route;
}

Route choose_route(const Shape& shape, const Chip& chip) {
  Route route = choose_kernel(shape, chip);
  route.overlap = chip.overlaps;
  return route;
}

std::ostream& operator<<(std::ostream& out, const Route& route) {
  if (route.kind == Kind::cluster)
    return out << "cluster " << route.cluster << 'x' << route.threads;
  return out << (route.kind == Kind::stream ? "stream " : "registers ") << route.threads;
}

}  // namespace kvferry::detail::topk
