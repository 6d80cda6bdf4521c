#include "store/client/pool_copy_plan.hpp"

#include <algorithm>
#include <iterator>
#include <memory>
#include <optional>

#include "store/schema/page_region.hpp"

namespace kvferry::detail::store {
namespace {

/// Presents the pool to the layout's planner as a span of a cache. Each extent becomes a plane,
/// with the extent's slots as its block table.
class PoolSpan {
 public:
  PoolSpan(const HostPool& pool, std::int64_t page_tokens)
      : pool_(&pool), page_tokens_(page_tokens) {
    span_.cache = cache_;
  }

  [[nodiscard]] const SpanData& span() const { return span_; }

  /// Adds a plane for `extent`, as if its parts were not packed, and returns that plane.
  const PlaneSpec& add(const PlaneSpec& rank_plane, const PartExtent& extent) {
    const PlaneSpec& plane = cache_->spec.planes.emplace_back(
        page_plane(PlaneKind::of(rank_plane), extent.stored, page_tokens_));
    const std::int64_t rows = rows_in_page(plane, page_tokens_);
    Strides strides{.block = static_cast<std::int64_t>(pool_->slot_bytes()),
                    .row = plane.dtype.bytes,
                    .dims = plane.row_shape};
    for (auto dim = strides.dims.rbegin(); dim != strides.dims.rend(); ++dim) {
      strides.row *= std::exchange(*dim, strides.row);
    }
    strides.head = rows * strides.row;
    const std::int64_t layer_bytes = extent.stored.heads.size() * strides.head;
    cache_->layouts.push_back({.rows_per_block = rows,
                               .strides = {strides},
                               .strides_of = std::vector<std::uint32_t>(plane.layers.size())});
    std::vector<std::uintptr_t>& bases = cache_->bases.emplace_back();
    while (bases.size() < plane.layers.size()) {
      bases.push_back(
          reinterpret_cast<std::uintptr_t>(pool_->at(0) + std::ssize(bases) * layer_bytes));
    }
    span_.planes.push_back(
        {.layers = {}, .table = static_cast<std::uint32_t>(span_.tables.size())});
    span_.tables.push_back({.first_entry = extent.first_page, .blocks = extent.slots});
    return plane;
  }

 private:
  const HostPool* pool_;
  std::int64_t page_tokens_;
  std::shared_ptr<CacheData> cache_ = std::make_shared<CacheData>();
  SpanData span_;
};

/// Adds `count` consecutive rows. If they continue the last set's pattern, that set is extended.
void add_row_range(std::vector<RowSet>& sets, std::int64_t first, std::int64_t count) {
  if (!sets.empty() && sets.back().run == count && sets.back().count % count == 0) {
    RowSet& last = sets.back();
    if (last.count == count) last.period = first - last.first;
    if (last.at(last.count) == first) {
      last.count += count;
      return;
    }
  }
  sets.push_back({.first = first, .count = count, .run = count, .period = count});
}

/// Adds the rank's share of `rows`: the rest of a run that began earlier, if any, then the others.
void add_rank_rows(std::vector<RowSet>& sets, const RowShard& row_shard, Range rows) {
  Range local = row_shard.local(rows);
  if (local.size() <= 0) return;
  const std::int64_t count =
      row_shard.sharded() ? std::min(row_shard.run - local.start % row_shard.run, local.size())
                          : local.size();
  if (count < row_shard.run || count == local.size()) {
    add_row_range(sets, row_shard.global(local.start), count);
    local.start += count;
  }
  if (local.size() == 0) return;
  sets.push_back({.first = row_shard.global(local.start),
                  .count = local.size(),
                  .run = row_shard.run,
                  .period = row_shard.period()});
}

/// Converts the rows that an extent copies from the store's form to the layout's.
std::vector<RowSet> row_sets_of(const SpanData& span, std::size_t plane, const PartExtent& extent,
                                std::int64_t page_tokens) {
  if (span.spec(plane).state) return {{.first = 0, .count = 1}};
  const std::int64_t page_rows = rows_in_page(span.spec(plane), page_tokens);
  const std::int64_t origin = extent.first_page * page_rows;
  const std::vector<Range> all{{.start = 0, .stop = std::ssize(extent.slots) * page_rows}};
  const Range moved = span.rows(plane);
  std::vector<RowSet> sets;
  for (const Range range : extent.rows.empty() ? all : extent.rows) {
    add_rank_rows(
        sets, span.row_shard(plane),
        intersect_ranges(moved, {.start = origin + range.start, .stop = origin + range.stop}));
  }
  return sets;
}

/// What the pieces of one move need to know if their extent is packed.
struct MovePacking {
  std::optional<packing::Layout> layout;
  std::int64_t cell_bytes = 0;
  std::uint32_t first_counter = 0;
};

packing::PagePacking packing_of(OperationKind kind, const Plan& plan,
                                std::span<const MovePacking> moves, const HostPool& pool) {
  const auto direction =
      kind == OperationKind::put ? packing::Direction::pack : packing::Direction::unpack;
  packing::PagePacking pages;
  for (std::uint32_t piece = 0; piece < plan.view().pieces; ++piece) {
    const MovePacking& move = moves[plan.move_of_piece()[piece]];
    if (!move.layout) continue;
    pages.add(plan, piece, direction, *move.layout, move.cell_bytes, pool.at(0),
              move.first_counter);
  }
  return pages;
}

}  // namespace

std::vector<std::uint32_t> PoolCopyPlan::overflowed(std::span<const std::uint32_t> spilled) const {
  std::vector<std::uint32_t> slots;
  for (std::size_t i = 0; i < spilled.size(); ++i) {
    if (spilled[i] > packed_parts[i].layout.spill_slots) slots.push_back(packed_parts[i].slot);
  }
  return slots;
}

std::uint64_t PoolCopyPlan::bytes_of(std::span<const std::uint32_t> slots) const {
  std::uint64_t tiles = 0;
  for (const PackedPart& part : packed_parts) {
    if (slots.empty() || slots.front() != part.slot) continue;
    tiles += part.layout.tiles;
    slots = slots.subspan(1);
  }
  return tiles * packing::kTileBytes;
}

SpanSelection selection_of(const SpanData& span) {
  SpanSelection selection{.spec = span.cache->spec, .tokens = span.tokens};
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    selection.spec.planes[plane].layers = span.planes[plane].layers;
  }
  std::erase_if(selection.spec.planes, [](const PlaneSpec& plane) { return plane.layers.empty(); });
  return selection;
}

PoolCopyPlan plan_pool_copy(OperationKind kind, const SpanData& span,
                            const std::vector<PartExtent>& extents, const HostPool& pool,
                            std::int64_t page_tokens) {
  std::vector<std::size_t> selected;
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    if (!span.planes[plane].layers.empty()) selected.push_back(plane);
  }
  PoolSpan pool_span(pool, page_tokens);
  PoolCopyPlan result;
  std::vector<BoxMove> moves;
  std::vector<MovePacking> move_packings;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const PartExtent& extent = extents[i];
    const std::size_t plane = selected.at(extent.plane);
    const PlaneSpec& part = pool_span.add(span.spec(plane), extent);
    const MovePacking packed{
        .layout = extent.packed ? packed_layout(part, page_tokens) : std::nullopt,
        .cell_bytes = cell_bytes(part),
        .first_counter = static_cast<std::uint32_t>(result.packed_parts.size())};
    const std::int64_t part_bytes =
        packed.layout
            ? static_cast<std::int64_t>(packed.layout->bytes())
            : static_cast<std::int64_t>(bytes_per_row(part)) * rows_in_page(part, page_tokens);
    for (const std::uint32_t slot : extent.slots) {
      const auto start = static_cast<std::int64_t>(slot * pool.slot_bytes());
      result.pool_ranges.push_back({.start = start, .stop = start + part_bytes});
      if (packed.layout && kind == OperationKind::put)
        result.packed_parts.push_back({.slot = slot, .layout = *packed.layout});
    }
    for (const RowSet& rows : row_sets_of(span, plane, extent, page_tokens)) {
      move_packings.push_back(packed);
      BoxMove& move = moves.emplace_back(BoxMove{
          .source = &pool_span.span(),
          .source_plane = i,
          .destination = &span,
          .destination_plane = plane,
          .box = {.layers = extent.copied.layers, .heads = extent.copied.heads, .rows = rows}});
      if (kind == OperationKind::restore) continue;
      std::swap(move.source, move.destination);
      std::swap(move.source_plane, move.destination_plane);
    }
  }
  result.plan = Plan::by_layer(moves);
  result.packing = packing_of(kind, result.plan, move_packings, pool);
  return result;
}

}  // namespace kvferry::detail::store
