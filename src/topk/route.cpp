#include "topk/route.hpp"

#include <algorithm>
#include <bit>
#include <ostream>

#include "runtime/require.hpp"
#include "topk/sample.hpp"

namespace kvferry::detail::topk {
namespace {

using Kind = Route::Kind;

constexpr std::uint32_t kSmallBlock = 256;
constexpr std::uint32_t kMediumBlock = 512;
constexpr std::uint32_t kLargeBlock = 1024;

// An SM holds one large block, two medium ones or four small ones. Where there are more rows than
// SMs, smaller blocks win, since one reads while another selects.

bool medium_block_has_room(const Shape& shape) { return 4 * shape.k <= kHeld * kMediumBlock; }

Route for_short_rows(const Shape& shape, const Chip& chip) {
  const std::uint32_t needed = std::bit_ceil((shape.width + kHeld - 1) / kHeld);
  if (needed == kLargeBlock && shape.rows > chip.sm_count && medium_block_has_room(shape)) {
    return {.kind = Kind::stream, .threads = kMediumBlock};
  }
  const std::uint32_t least = shape.rows <= 2 * chip.sm_count ? kMediumBlock : kSmallBlock;
  return {.kind = Kind::registers, .threads = std::max(least, needed)};
}

Route for_long_rows(const Shape& shape, const Chip& chip) {
  // A cluster needs SMs of one group, so only pairs can fill the GPU and still all run at once.
  const std::uint32_t each = chip.sm_count / std::max(1U, shape.rows);
  const std::uint32_t spare_sms =
      std::max(std::min(each, 2U), chip.sm_count * 3 / 4 / std::max(1U, shape.rows));
  const std::uint32_t tiles = shape.width / (kHeld * kMediumBlock);
  const std::uint32_t cluster =
      std::bit_floor(std::max(1U, std::min({chip.largest_cluster, spare_sms, tiles})));
  const bool busy =
      cluster == 1 ? shape.rows <= chip.sm_count : cluster > 2 && tiles >= 8 * cluster;
  return {.kind = cluster == 1 ? Kind::stream : Kind::cluster,
          .threads = busy || !medium_block_has_room(shape) ? kLargeBlock : kMediumBlock,
          .cluster = cluster};
}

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

Route choose_route(const Shape& shape, const Chip& chip) {
  Route route =
      shape.width <= kHeld * kLargeBlock ? for_short_rows(shape, chip) : for_long_rows(shape, chip);
  if (!can_run(route, shape, chip)) route.threads = kMediumBlock;
  if (!can_run(route, shape, chip)) {
    fail(ErrorCode::system, "k is ", shape.k, ", which needs ", shared_bytes(route, shape),
         " B of shared memory; this GPU has ", chip.shared_bytes, " B");
  }
  route.overlap = chip.overlaps;
  return route;
}

std::ostream& operator<<(std::ostream& out, const Route& route) {
  if (route.kind == Kind::cluster)
    return out << "cluster " << route.cluster << 'x' << route.threads;
  return out << (route.kind == Kind::stream ? "stream " : "registers ") << route.threads;
}

}  // namespace kvferry::detail::topk
