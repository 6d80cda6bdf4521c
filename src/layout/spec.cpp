#include "layout/spec.hpp"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include "layout/limits.hpp"
#include "runtime/require.hpp"

namespace kvferry {

using detail::require;
using detail::require_within;

Heads Heads::shard(std::int64_t total, std::int64_t size, std::int64_t rank) {
  require_within(total, 1, detail::kMaxHeads, "the total of heads");
  require_within(size, 1, detail::kMaxHeads, "the number of ranks");
  require_within(rank, 0, size - 1, "rank");
  require(size > total || total % size == 0, total, " heads do not divide among ", size,
          " ranks; state each rank's share as Heads(start, stop, total)");
  const std::int64_t start = rank * total / size;
  return {.start = start, .stop = start + std::max<std::int64_t>(1, total / size), .total = total};
}

namespace detail {
namespace {

void validate_row(const PlaneSpec& plane) {
  require(!plane.dtype.name.empty(), "the dtype has no name");
  require_within(plane.dtype.bytes, 1, kMaxRowBytes, "the size of dtype ", plane.dtype.name);
  require_within(std::ssize(plane.row_shape), 0, kMaxDims, "the number of dim axes");
  std::int64_t bytes = plane.dtype.bytes * (plane.heads.stop - plane.heads.start);
  for (const std::int64_t extent : plane.row_shape) {
    require_within(extent, 1, kMaxRowBytes, "the extent of a dim axis");
    bytes = std::min(bytes, kMaxRowBytes + 1) * extent;
  }
  require(bytes <= kMaxRowBytes, "a row of all its heads is larger than the limit of ",
          kMaxRowBytes, " B");
}

void validate_tokens(const PlaneSpec& plane, const TokenShard& shard) {
  require_within(plane.tokens_per_row, 1, kMaxTokens, "tokens_per_row");
  require_within(plane.window, 0, kMaxTokens, "window");
  require_within(plane.block_tokens, plane.state ? 0 : 1, kMaxTokens, "block_tokens");
  if (plane.state) {
    require(plane.window == 0 && plane.tokens_per_row == 1,
            "state is moved whole, so it takes neither window nor tokens_per_row");
    return;
  }
  require(plane.block_tokens % plane.tokens_per_row == 0, "block_tokens is ", plane.block_tokens,
          "; expected a multiple of tokens_per_row, ", plane.tokens_per_row);
  require(shard.size == 1 || shard.run % plane.tokens_per_row == 0, "a row of ",
          plane.tokens_per_row, " tokens would be split over ranks by token_shard's runs of ",
          shard.run);
}

void validate(const PlaneSpec& plane, const TokenShard& shard) {
  for (const std::string* text : {&plane.dtype.name, &plane.format, &plane.group}) {
    require_within(std::ssize(*text), 0, kMaxTextBytes, "the length of its dtype, format or group");
  }
  require(!plane.layers.empty(), "it has no layers");
  for (const int layer : plane.layers) require_within(layer, 0, kMaxLayerId, "a layer id");
  require(std::ranges::adjacent_find(plane.layers, std::greater_equal{}) == plane.layers.end(),
          "its layer ids do not ascend");
  detail::validate(plane.heads);
  validate_row(plane);
  validate_tokens(plane, shard);
}

template <typename Value>
void require_same(const PlaneSpec& plane, const char* what, const Value& source,
                  const Value& destination, const char* unit = "") {
  require_match(source == destination, "plane '", plane.name, "': ", what, source, unit,
                " at the source and ", destination, unit, " at the destination");
}

}  // namespace

std::ostream& operator<<(std::ostream& out, PrintedShape shape) {
  out << '[';
  const char* separator = "";
  for (const std::int64_t extent : *shape.extents) out << std::exchange(separator, ", ") << extent;
  return out << ']';
}

void validate(const Heads& heads) {
  require_within(heads.total, 1, kMaxHeads, "the total of heads");
  require(0 <= heads.start && heads.start < heads.stop && heads.stop <= heads.total, "heads are ",
          Range{.start = heads.start, .stop = heads.stop}, "; expected one or more within ",
          Range{.start = 0, .stop = heads.total});
}

void validate(const CacheSpec& spec) {
  const TokenShard& shard = spec.token_shard;
  require_within(std::ssize(spec.model), 0, kMaxTextBytes, "the length of model");
  require_within(shard.size, 1, kMaxTokens, "token_shard's size");
  require_within(shard.rank, 0, shard.size - 1, "token_shard's rank");
  require_within(shard.run, 1, kMaxTokens / shard.size, "token_shard's run");
  require_within(std::ssize(spec.planes), 1, kMaxPlanes, "the number of planes");
  for (int index = 0; const PlaneSpec& plane : spec.planes) {
    require_within(std::ssize(plane.name), 1, kMaxTextBytes, "the length of a plane's name");
    require(find_plane(spec, plane.name) == index++, "two planes are named '", plane.name, "'");
    name_plane_in_errors(plane.name, [&] { validate(plane, shard); });
  }
}

void require_compatible(const PlaneSpec& source, const PlaneSpec& destination) {
  require_same(source, "the dtype is ", source.dtype.name, destination.dtype.name);
  require_same(source, "rows are ", cell_bytes(source), cell_bytes(destination), " B");
  require_match(source.row_shape == destination.row_shape, "plane '", source.name,
                "': the row shape is ", PrintedShape{&source.row_shape}, " at the source and ",
                PrintedShape{&destination.row_shape}, " at the destination");
  require_match(source.format == destination.format, "plane '", source.name, "': the format is '",
                source.format, "' at the source and '", destination.format, "' at the destination");
  require_same(source, "the total of heads is ", source.heads.total, destination.heads.total);
  require_same(source, "tokens_per_row is ", source.tokens_per_row, destination.tokens_per_row);
  require_match(
      source.state == destination.state, "plane '", source.name, "': it is state at the ",
      source.state ? "source but not at the destination" : "destination but not at the source");
}

std::int64_t cell_bytes(const PlaneSpec& plane) {
  return std::accumulate(plane.row_shape.begin(), plane.row_shape.end(), plane.dtype.bytes,
                         std::multiplies{});
}

int find_plane(const CacheSpec& spec, const std::string& name) {
  const auto found = std::ranges::find(spec.planes, name, &PlaneSpec::name);
  return found == spec.planes.end() ? -1 : static_cast<int>(found - spec.planes.begin());
}

}  // namespace detail
}  // namespace kvferry
