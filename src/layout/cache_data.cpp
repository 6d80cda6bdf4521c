#include "layout/cache_data.hpp"

#include <algorithm>
#include <atomic>
#include <iterator>

#include "layout/axes.hpp"
#include "layout/limits.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

std::uint64_t next_cache_id() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

Heads heads_of(const Plane& plane, std::int64_t held) {
  require(plane.heads.has_value() != plane.replicated, "exactly one of heads and replicated is ",
          "required, since a guess would mix up ranks silently");
  if (!plane.heads) return {.start = 0, .stop = held, .total = held};
  const Heads heads = *plane.heads;
  validate(heads);
  require(held == heads.stop - heads.start, "the arrays hold ", held, " heads, but heads is ",
          Range{.start = heads.start, .stop = heads.stop});
  return heads;
}

PlaneSpec spec_of(const Plane& plane, const ArrayLayout& first, const DType& dtype) {
  if (plane.window) require_within(*plane.window, 1, kMaxTokens, "window");
  if (plane.block_tokens) require_within(*plane.block_tokens, 1, kMaxTokens, "block_tokens");
  require_within(plane.tokens_per_row, 1, kMaxTokens, "tokens_per_row");
  require_within(first.rows, 1, kMaxTokens, "the extent of the token axis");
  return {.name = plane.name,
          .dtype = dtype,
          .format = plane.format,
          .row_shape = first.row_shape,
          .layers = {},
          .heads = heads_of(plane, first.heads),
          .tokens_per_row = plane.tokens_per_row,
          .window = plane.window.value_or(0),
          .state = plane.state,
          .group = plane.group,
          .block_tokens =
              plane.block_tokens.value_or(plane.state ? 0 : first.rows * plane.tokens_per_row)};
}

void add_strides(PlaneLayout& layout, const Strides& strides) {
  if (layout.strides.empty() || layout.strides.back() != strides) layout.strides.push_back(strides);
  layout.strides_of.push_back(static_cast<std::uint32_t>(layout.strides.size() - 1));
}

void add_plane(CacheData& cache, const Plane& plane) {
  require(!plane.layers.empty(), "it has no layers; leave it out on a rank that holds none");
  const Axes axes(plane.axes, plane.state);
  const auto& [first_id, first_array] = *plane.layers.begin();
  const ArrayLayout first = axes.read(first_array, first_id);
  if (cache.bases.empty()) cache.device = first_array.device;

  PlaneSpec& spec = cache.spec.planes.emplace_back(spec_of(plane, first, first_array.dtype));
  PlaneLayout& layout = cache.layouts.emplace_back();
  std::vector<std::uintptr_t>& bases = cache.bases.emplace_back();
  std::string& unwritable = cache.unwritable.emplace_back();
  layout.blocks = first.blocks;
  layout.rows_per_block = first.rows;
  for (const auto& [id, array] : plane.layers) {
    const ArrayLayout layer_layout = axes.read(array, id);
    require(array.device == cache.device, "layer ", id, " is on ", array.device,
            ", but the cache's first array is on ", cache.device);
    require(array.dtype == spec.dtype, "layer ", id, " is ", array.dtype.name, ", but layer ",
            first_id, " is ", spec.dtype.name);
    require(layer_layout.rows == first.rows && layer_layout.heads == first.heads &&
                layer_layout.row_shape == first.row_shape,
            "layer ", id, " has shape ", PrintedShape{&array.shape}, ", but layer ", first_id,
            " has ", PrintedShape{&first_array.shape}, "; only the number of blocks may differ");
    if (array.read_only) unwritable = concat("layer ", id, " is read-only");
    if (layer_layout.overlaps)
      unwritable = concat("the strides of layer ", id, " make its cells overlap");
    spec.layers.push_back(id);
    layout.blocks = std::min(layout.blocks, layer_layout.blocks);
    add_strides(layout, layer_layout.strides);
    bases.push_back(reinterpret_cast<std::uintptr_t>(array.data));
    if (array.owner) cache.owners.push_back(array.owner);
  }
}

void validate(const PlaneSpec& plane, const PlaneLayout& layout) {
  require_within(layout.blocks, 1, kMaxBlocks, "the number of blocks");
  require_within(layout.rows_per_block, 1, plane.state ? 1 : kMaxTokens, "the rows in a block");
  const std::int64_t tokens = layout.rows_per_block * plane.tokens_per_row;
  require(plane.state || plane.block_tokens % tokens == 0, "block_tokens is ", plane.block_tokens,
          "; expected a multiple of the ", tokens, " tokens in a block of the arrays");
  require(layout.strides_of.size() == plane.layers.size(), "some layers have no strides");
  for (std::size_t layer = 0; layer < plane.layers.size(); ++layer) {
    const std::uint32_t index = layout.strides_of[layer];
    require(index < layout.strides.size() &&
                layout.strides[index].dims.size() == plane.row_shape.size(),
            "layer ", plane.layers[layer], " has no strides");
    footprint(plane, layout, layer);
  }
}

}  // namespace

CachePtr make_cache(const std::vector<Plane>& planes, const CacheOptions& options) {
  require_within(std::ssize(planes), 1, kMaxPlanes, "the number of planes");
  auto cache = std::make_shared<CacheData>();
  cache->id = next_cache_id();
  cache->spec.model = options.model;
  cache->spec.token_shard = options.token_shard;
  for (const Plane& plane : planes)
    name_plane_in_errors(plane.name, [&] { add_plane(*cache, plane); });
  validate(*cache);
  std::vector<std::uintptr_t> bases;
  for (const auto& plane_bases : cache->bases)
    bases.insert(bases.end(), plane_bases.begin(), plane_bases.end());
  std::ranges::sort(bases);
  cache->aliased = std::ranges::adjacent_find(bases) != bases.end();
  return cache;
}

void validate(const CacheDescription& cache) {
  validate(cache.spec);
  require(cache.layouts.size() == cache.spec.planes.size(), "some planes have no layout");
  for (std::size_t i = 0; i < cache.layouts.size(); ++i) {
    const PlaneSpec& plane = cache.spec.planes[i];
    name_plane_in_errors(plane.name, [&] { validate(plane, cache.layouts[i]); });
  }
}

std::int64_t blocks_per_entry(const PlaneSpec& plane, const PlaneLayout& layout) {
  return plane.state ? 1 : plane.block_tokens / (layout.rows_per_block * plane.tokens_per_row);
}

Range footprint(const PlaneSpec& plane, const PlaneLayout& layout, std::size_t layer) {
  const Strides& strides = layout.strides[layout.strides_of[layer]];
  Range bytes{.start = 0, .stop = plane.dtype.bytes};
  const auto add_axis = [&](std::int64_t extent, std::int64_t stride) {
    const std::int64_t most = kMaxBytes / std::max<std::int64_t>(1, extent - 1);
    require(stride >= -most && stride <= most, "a stride of ", stride,
            " B makes an array larger than the limit of ", kMaxBytes, " B");
    (stride < 0 ? bytes.start : bytes.stop) += (extent - 1) * stride;
  };
  add_axis(layout.blocks, strides.block);
  add_axis(layout.rows_per_block, strides.row);
  add_axis(plane.heads.stop - plane.heads.start, strides.head);
  for (std::size_t i = 0; i < strides.dims.size(); ++i) {
    add_axis(plane.row_shape[i], strides.dims[i]);
  }
  return bytes;
}

}  // namespace kvferry::detail
