#include "layout/span_data.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>
#include <utility>

#include "layout/limits.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

/// An open-addressing set of block ids. Every copy checks its tables with one, so it must be fast.
class BlockSet {
 public:
  explicit BlockSet(std::size_t most) : slots_(std::bit_ceil(2 * most + 2), kEmpty) {}

  /// Returns false if `block` was already in the set.
  bool insert(std::uint32_t block) { return std::exchange(slot(block), block) == kEmpty; }
  bool contains(std::uint32_t block) { return slot(block) == block; }

 private:
  static constexpr std::uint32_t kEmpty = ~0U;

  std::uint32_t& slot(std::uint32_t block) {
    const std::size_t mask = slots_.size() - 1;
    std::size_t i = (block * 0x9E3779B97F4A7C15ULL >> 32U) & mask;
    while (slots_[i] != kEmpty && slots_[i] != block) i = (i + 1) & mask;
    return slots_[i];
  }

  std::vector<std::uint32_t> slots_;
};

void validate_tokens(Range tokens) {
  require(0 <= tokens.start && tokens.start <= tokens.stop && tokens.stop <= kMaxTokens,
          "tokens are ", tokens, "; expected a range within ",
          Range{.start = 0, .stop = kMaxTokens});
}

/// The block-table entries that hold the span's rows of the plane.
Range entries_of(const SpanData& span, std::size_t plane) {
  const PlaneSpec& spec = span.spec(plane);
  if (spec.state) {
    const std::int64_t last_token = std::max<std::int64_t>(0, span.tokens.stop - 1);
    const std::int64_t entry = spec.block_tokens == 0 ? 0 : last_token / spec.block_tokens;
    return {.start = entry, .stop = entry + 1};
  }
  const Range local = span.row_shard(plane).local(span.rows(plane));
  if (local.size() == 0) return {};
  const std::int64_t rows_per_entry = spec.block_tokens / spec.tokens_per_row;
  return {.start = local.start / rows_per_entry, .stop = (local.stop - 1) / rows_per_entry + 1};
}

template <typename Id>
void validate_blocks(const SpanData& span, std::size_t plane, std::int64_t first_entry,
                     std::span<const Id> blocks) {
  const PlaneLayout& layout = span.cache->layouts[plane];
  const std::int64_t count = layout.blocks / blocks_per_entry(span.spec(plane), layout);
  const auto bad =
      std::ranges::find_if(blocks, [&](std::int64_t block) { return block < 0 || block >= count; });
  if (bad == blocks.end()) return;
  fail(ErrorCode::invalid_argument, "plane '", span.spec(plane).name, "': entry ",
       first_entry + (bad - blocks.begin()), " of the table is block ", *bad, "; expected 0 to ",
       count - 1);
}

void count_bytes(SpanData& span) {
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    const PlaneSpec& spec = span.spec(plane);
    const std::int64_t layer_bytes = span.row_shard(plane).local(span.rows(plane)).size() *
                                     (spec.heads.stop - spec.heads.start) * cell_bytes(spec);
    span.bytes += static_cast<std::uint64_t>(std::min(layer_bytes, kMaxBytes / 2 + 1)) *
                  span.planes[plane].layers.size();
    require(span.bytes <= kMaxBytes / 2, "the span is larger than the limit of ", kMaxBytes / 2,
            " B");
  }
}

std::vector<PlaneSelection> select_planes(const CacheSpec& spec, const SpanOptions& options) {
  std::vector<bool> wanted(spec.planes.size(), !options.planes.has_value());
  for (const std::string& name : options.planes.value_or(std::vector<std::string>{})) {
    const int plane = find_plane(spec, name);
    require(plane >= 0, "planes names '", name, "', but the cache has no such plane");
    wanted[static_cast<std::size_t>(plane)] = true;
  }
  std::vector<int> layers = options.layers.value_or(std::vector<int>{});
  for (const int layer : layers) require_within(layer, 0, kMaxLayerId, "a layer id");
  std::ranges::sort(layers);
  std::vector<PlaneSelection> selections(spec.planes.size());
  for (std::size_t plane = 0; plane < selections.size(); ++plane) {
    if (!wanted[plane]) continue;
    const std::vector<int>& held = spec.planes[plane].layers;
    std::ranges::set_intersection(held, options.layers ? layers : held,
                                  std::back_inserter(selections[plane].layers));
  }
  return selections;
}

void add_table(SpanData& span, std::size_t plane, BlockTable blocks) {
  const PlaneSpec& spec = span.spec(plane);
  const Range entries = entries_of(span, plane);
  require(!spec.state || spec.block_tokens > 0 || blocks.size() == 1, "plane '", spec.name,
          "': state is one block, but its table has ", blocks.size(),
          " entries; give the plane a group of its own, or block_tokens");
  require(entries.stop <= std::ssize(blocks), "plane '", spec.name, "': the table has ",
          blocks.size(), " entries, but tokens ", span.tokens, " in blocks of ", spec.block_tokens,
          " need ", entries.stop);
  const BlockTable used = blocks.subspan(static_cast<std::size_t>(entries.start),
                                         static_cast<std::size_t>(entries.size()));
  validate_blocks(span, plane, entries.start, used);

  const auto same = std::ranges::find_if(span.tables, [&](const TableSlice& table) {
    return table.first_entry == entries.start && std::ranges::equal(table.blocks, used);
  });
  span.planes[plane].table = static_cast<std::uint32_t>(same - span.tables.begin());
  if (same == span.tables.end()) {
    span.tables.push_back({.first_entry = entries.start, .blocks = {used.begin(), used.end()}});
  }
}

SpanPtr assemble(CachePtr cache, Range tokens, const SpanOptions& options,
                 const std::function<BlockTable(const PlaneSpec&)>& table_of) {
  validate_tokens(tokens);
  auto span = std::make_shared<SpanData>();
  span->tokens = tokens;
  span->planes = select_planes(cache->spec, options);
  span->cache = std::move(cache);
  for (std::size_t plane = 0; plane < span->planes.size(); ++plane) {
    if (!span->planes[plane].layers.empty()) add_table(*span, plane, table_of(span->spec(plane)));
  }
  count_bytes(*span);
  return span;
}

/// Whether the two planes use the same array for some layer that both spans include.
bool have_common_array(const SpanData& a, std::size_t plane_a, const SpanData& b,
                       std::size_t plane_b) {
  const std::vector<int>& ids_a = a.spec(plane_a).layers;
  const std::vector<int>& ids_b = b.spec(plane_b).layers;
  for (std::size_t i = 0, j = 0; i < ids_a.size() && j < ids_b.size();) {
    const int id_a = ids_a[i];
    const int id_b = ids_b[j];
    if (id_a == id_b && a.cache->bases[plane_a][i] == b.cache->bases[plane_b][j] &&
        std::ranges::binary_search(a.planes[plane_a].layers, id_a) &&
        std::ranges::binary_search(b.planes[plane_b].layers, id_a)) {
      return true;
    }
    i += id_a <= id_b ? 1 : 0;
    j += id_b <= id_a ? 1 : 0;
  }
  return false;
}

// Layers of different groups may share an array, because their block tables keep them apart.
void require_distinct_arrays(const SpanData& span) {
  std::map<std::pair<std::string_view, std::uintptr_t>, std::pair<std::string_view, int>> seen;
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    const PlaneSpec& spec = span.spec(plane);
    for (const int layer : span.planes[plane].layers) {
      const auto index = std::ranges::lower_bound(spec.layers, layer) - spec.layers.begin();
      const std::uintptr_t base = span.cache->bases[plane][static_cast<std::size_t>(index)];
      const auto [other, fresh] = seen.try_emplace({spec.group, base}, spec.name, layer);
      require(fresh, "plane '", spec.name, "' cannot be a destination: layer ", layer,
              " is the same array as layer ", other->second.second, " of plane '",
              other->second.first, "'; leave one of them out");
    }
  }
}

}  // namespace

SpanPtr make_span(CachePtr cache, BlockTable blocks, Range tokens, const SpanOptions& options) {
  const PlaneSpec* first = nullptr;
  return assemble(std::move(cache), tokens, options, [&](const PlaneSpec& plane) {
    if (first == nullptr) first = &plane;
    require(plane.group == first->group, "plane '", first->name, "' is in group '", first->group,
            "' and plane '", plane.name, "' in group '", plane.group,
            "'; give a mapping from group to table");
    return blocks;
  });
}

SpanPtr make_span(CachePtr cache, const std::map<std::string, BlockTable>& blocks, Range tokens,
                  const SpanOptions& options) {
  return assemble(std::move(cache), tokens, options, [&](const PlaneSpec& plane) {
    const auto table = blocks.find(plane.group);
    require(table != blocks.end(), "plane '", plane.name, "': there is no table for its group '",
            plane.group, "'");
    return table->second;
  });
}

SpanPtr make_span(CachePtr cache, SpanDescription description) {
  auto span = std::make_shared<SpanData>();
  static_cast<SpanDescription&>(*span) = std::move(description);
  span->cache = std::move(cache);
  validate_tokens(span->tokens);
  require(span->planes.size() == span->cache->spec.planes.size(),
          "the span's planes are not its cache's");
  for (std::size_t plane = 0; plane < span->planes.size(); ++plane) {
    const PlaneSelection& selection = span->planes[plane];
    if (selection.layers.empty()) continue;
    require(std::ranges::is_sorted(selection.layers) &&
                std::ranges::includes(span->spec(plane).layers, selection.layers),
            "the span's layers are not its cache's");
    require(selection.table < span->tables.size(), "the span lacks a table");
    const TableSlice& table = span->tables[selection.table];
    const Range entries = entries_of(*span, plane);
    require(table.first_entry == entries.start && std::ssize(table.blocks) == entries.size(),
            "the span's table does not fit its tokens");
    validate_blocks<std::uint32_t>(*span, plane, table.first_entry, table.blocks);
  }
  count_bytes(*span);
  return span;
}

std::string reason_if_empty(const SpanData& span) {
  if (span.bytes > 0) return "";
  const auto has_layers = [](const PlaneSelection& plane) { return !plane.layers.empty(); };
  return std::ranges::any_of(span.planes, has_layers)
             ? concat("the cache holds no row of tokens ", span.tokens)
             : "the span's layers and planes match none of the cache's";
}

void require_writable(const SpanData& span) {
  if (span.cache->aliased) require_distinct_arrays(span);
  std::vector<bool> checked(span.tables.size());
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    const PlaneSelection& selection = span.planes[plane];
    if (selection.layers.empty()) continue;
    const std::string& name = span.spec(plane).name;
    const std::string& reason = span.cache->unwritable[plane];
    require(reason.empty(), "plane '", name, "' cannot be a destination: ", reason);
    if (checked[selection.table]) continue;
    checked[selection.table] = true;
    const std::vector<std::uint32_t>& blocks = span.tables[selection.table].blocks;
    BlockSet seen(blocks.size());
    for (const std::uint32_t block : blocks) {
      require(seen.insert(block), "plane '", name, "': the destination's table names block ", block,
              " twice");
    }
  }
}

void require_apart(const SpanData& source, const SpanData& destination) {
  for (std::size_t plane = 0; plane < destination.planes.size(); ++plane) {
    const std::string& name = destination.spec(plane).name;
    const int found = find_plane(source.cache->spec, name);
    if (found < 0) continue;
    const auto source_plane = static_cast<std::size_t>(found);
    if (!have_common_array(source, source_plane, destination, plane)) continue;
    const auto& read = source.tables[source.planes[source_plane].table].blocks;
    BlockSet in_source(read.size());
    for (const std::uint32_t block : read) in_source.insert(block);
    for (const std::uint32_t block : destination.tables[destination.planes[plane].table].blocks) {
      require(!in_source.contains(block), "plane '", name, "': block ", block,
              " is in both the source and the destination");
    }
  }
}

}  // namespace kvferry::detail
