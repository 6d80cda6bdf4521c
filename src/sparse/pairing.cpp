#include "sparse/pairing.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "layout/rows.hpp"
#include "layout/strides.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail::sparse {
namespace {

constexpr std::int64_t kMaxCacheRows = std::numeric_limits<std::int32_t>::max();
constexpr std::size_t kMaxSharing = 4096;

/// One plane of one layer of a cache.
struct PlaneLayer {
  const CacheData* cache;
  std::size_t plane;
  std::size_t layer;

  [[nodiscard]] const PlaneSpec& spec() const { return cache->spec.planes[plane]; }
  [[nodiscard]] const PlaneLayout& layout() const { return cache->layouts[plane]; }
  [[nodiscard]] const Strides& strides() const {
    return layout().strides[layout().strides_of[layer]];
  }
  [[nodiscard]] std::uintptr_t base() const { return cache->bases[plane][layer]; }
  [[nodiscard]] std::int64_t rows() const { return layout().blocks * layout().rows_per_block; }

  [[nodiscard]] Range extent() const {
    const Range bytes = footprint(spec(), layout(), layer);
    const auto origin = static_cast<std::int64_t>(base());
    return {.start = origin + bytes.start, .stop = origin + bytes.stop};
  }

  /// Fills in the strides of `side`. Returns the bitwise OR of its strides and base address.
  std::uint64_t describe(PieceSide& side) const {
    side.block_stride = strides().block;
    side.row_stride = strides().row;
    side.rows_per_block = Divider::by(layout().rows_per_block);
    return stride_bits(side) | base();
  }
};

struct PlaneLayerPair {
  PlaneLayer host;
  PlaneLayer hot;
};

void validate(const HotCacheOptions& options) {
  require_within(options.k, 1, kMaxWanted, "k");
  require_within(options.next_n, 1, kMaxWanted, "next_n");
  const std::int64_t wanted = options.k * options.next_n;
  require_within(wanted, 1, kMaxWanted, "k * next_n");
  require(options.slots >= wanted, "slots is ", options.slots,
          ", but a step may select k * next_n = ", wanted,
          " rows of a request; give it that many slots at least, and better twice as many");
  require_within(options.slots, 1, kMaxSlots, "slots");
}

/// The index of the host plane with the same name as the hot cache's `plane`. Throws unless the two
/// planes are compatible.
std::size_t find_host_plane(const CacheData& host, const CacheData& hot, std::size_t plane) {
  PlaneSpec spec = hot.spec.planes[plane];
  const int found = find_plane(host.spec, spec.name);
  require_match(found >= 0, "the hot cache has plane '", spec.name,
                "', and the host cache has not");
  const PlaneSpec& host_spec = host.spec.planes[static_cast<std::size_t>(found)];
  require(!host_spec.state && !spec.state, "plane '", spec.name,
          "' is state, which has no rows to select");
  require(hot.unwritable[plane].empty(), "the hot cache's plane '", spec.name,
          "' cannot be written: ", hot.unwritable[plane]);
  // A slot holds one row, whatever its token count.
  spec.tokens_per_row = host_spec.tokens_per_row;
  try {
    require_compatible(host_spec, spec);
  } catch (const Error& error) {
    fail(error.code(),
         "the host cache is the source, and the hot one the destination: ", error.what());
  }
  require_match(host_spec.heads == spec.heads, "plane '", spec.name, "': the host cache has heads ",
                Range{.start = host_spec.heads.start, .stop = host_spec.heads.stop},
                " and the hot cache ", Range{.start = spec.heads.start, .stop = spec.heads.stop});
  return static_cast<std::size_t>(found);
}

std::map<int, std::vector<PlaneLayerPair>> pair_up(const CacheData& host, const CacheData& hot) {
  require(!host.device.is_gpu(), "the host cache is on ", host.device, "; expected host memory");
  require_match(hot.spec.model.empty() || hot.spec.model == host.spec.model,
                "the host cache is of model '", host.spec.model, "', and the hot cache of '",
                hot.spec.model, "'");
  require(!hot.aliased, "some of the hot cache's arrays are the same memory");
  std::map<int, std::vector<PlaneLayerPair>> pairs;
  for (std::size_t plane = 0; plane < hot.layouts.size(); ++plane) {
    const std::size_t host_plane = find_host_plane(host, hot, plane);
    const std::vector<int>& held = host.spec.planes[host_plane].layers;
    const PlaneSpec& spec = hot.spec.planes[plane];
    for (std::size_t layer = 0; layer < spec.layers.size(); ++layer) {
      const int id = spec.layers[layer];
      const auto found = std::ranges::lower_bound(held, id);
      require_match(found != held.end() && *found == id, "plane '", spec.name,
                    "': the hot cache has layer ", id, ", and the host cache has not");
      const PlaneLayerPair pair{.host = {.cache = &host,
                                         .plane = host_plane,
                                         .layer = static_cast<std::size_t>(found - held.begin())},
                                .hot = {.cache = &hot, .plane = plane, .layer = layer}};
      require(pair.host.extent().stop <= pair.hot.extent().start ||
                  pair.hot.extent().stop <= pair.host.extent().start,
              "plane '", spec.name, "': layer ", id, " is the same memory in both caches");
      pairs[id].push_back(pair);
      require_within(std::ssize(pairs[id]), 1, kMaxLayerPlanes, "the number of planes in layer ",
                     id);
    }
  }
  return pairs;
}

/// Groups all layers into sets that share a selection. A layer not in `shared` is a set of its own.
std::vector<std::set<int>> layers_by_selection(
    const std::map<int, std::vector<PlaneLayerPair>>& pairs,
    const std::vector<std::vector<int>>& shared) {
  std::vector<std::set<int>> lists;
  std::set<int> listed;
  for (const std::vector<int>& ids : shared) {
    require_within(std::ssize(ids), 0, kMaxSharing, "the number of layers that share a selection");
    for (const int id : ids) {
      require(pairs.contains(id), "shared has layer ", id, ", and the hot cache has not");
      require(listed.insert(id).second, "shared has layer ", id, " twice");
    }
    if (!ids.empty()) lists.emplace_back(ids.begin(), ids.end());
  }
  for (const auto& [id, layer_pairs] : pairs) {
    if (!listed.contains(id)) lists.push_back({id});
  }
  return lists;
}

CopyTarget make_target(const PlaneLayerPair& pair) {
  const PlaneSpec& spec = pair.host.spec();
  const std::int64_t heads = spec.heads.stop - spec.heads.start;
  CopyTarget target{.piece = {},
                    .bases = {.source = pair.host.base(), .destination = pair.hot.base()}};
  Piece& piece = target.piece;
  piece.row_bytes = Divider::by(heads * cell_bytes(spec));
  const std::int64_t run =
      merge_axes(piece, spec, heads, &pair.host.strides(), &pair.hot.strides());
  piece.word_bytes =
      widest_word(static_cast<std::uint64_t>(run) | pair.host.describe(piece.source) |
                  pair.hot.describe(piece.destination));
  return target;
}

SelectionState make_selection(const PlaneLayer& host) {
  const PlaneSpec& spec = host.spec();
  const RowShard row_shard = RowShard::of(host.cache->spec.token_shard, spec);
  SelectionState selection;
  selection.entries = kNone;
  selection.rows_per_entry = Divider::by(spec.block_tokens / spec.tokens_per_row);
  selection.tokens_per_row = Divider::by(spec.tokens_per_row);
  selection.period = Divider::by(row_shard.period());
  selection.run = static_cast<std::uint32_t>(row_shard.run);
  selection.offset = static_cast<std::uint32_t>(row_shard.rank * row_shard.run);
  return selection;
}

void add_to_selection(SelectionState& selection, const PlaneLayer& first, const PlaneLayer& host) {
  const auto require_same = [&](const char* what, const auto& one, const auto& other) {
    require(one == other, "planes '", first.spec().name, "' and '", host.spec().name,
            "' would have one selection, but their ", what, " is ", one, " and ", other,
            "; give each a HotCache of its own");
  };
  require_same("tokens_per_row", first.spec().tokens_per_row, host.spec().tokens_per_row);
  require_same("block_tokens", first.spec().block_tokens, host.spec().block_tokens);
  require_same("group", first.spec().group, host.spec().group);
  require_within(host.rows(), 1, kMaxCacheRows, "the number of rows in the host cache's plane '",
                 host.spec().name, "'");
  selection.entries = std::min(
      selection.entries, static_cast<std::uint32_t>(host.rows() / selection.rows_per_entry.value));
  if (const std::int64_t window = host.spec().window; window > 0)
    selection.window = static_cast<std::uint32_t>(std::min<std::int64_t>(selection.window, window));
  ++selection.target_count;
}

}  // namespace

Pairing::Pairing(const CacheData& host, const CacheData& hot, const HotCacheOptions& options) {
  validate(options);
  const std::map<int, std::vector<PlaneLayerPair>> pairs = pair_up(host, hot);
  std::int64_t hot_rows = kMaxCacheRows;
  for (const std::set<int>& ids : layers_by_selection(pairs, options.shared)) {
    const PlaneLayer& first = pairs.at(*ids.begin()).front().host;
    SelectionState& selection = selections.emplace_back(make_selection(first));
    for (const int id : ids) {
      Layer& layer =
          layers[id] = {.selection = selections.size() - 1, .leader = *ids.begin(), .parts = {}};
      for (const PlaneLayerPair& pair : pairs.at(id)) {
        add_to_selection(selection, first, pair.host);
        layer.parts.push_back({.host_plane = pair.host.plane,
                               .host_layer = pair.host.layer,
                               .target = targets.size()});
        targets.push_back(make_target(pair));
        hot_rows = std::min(hot_rows, pair.hot.rows());
      }
    }
  }
  require(hot_rows >= options.slots, "the hot cache's arrays have ", hot_rows,
          " rows; expected slots = ", options.slots, " for each request");
  seats = static_cast<std::uint32_t>(hot_rows / options.slots);
}

}  // namespace kvferry::detail::sparse
