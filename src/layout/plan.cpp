#include "layout/plan.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <limits>
#include <map>
#include <unordered_map>
#include <utility>

#include "layout/limits.hpp"
#include "layout/strides.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kBoxAlignment = 64;
constexpr std::int64_t kShortRowBytes = 64;

/// The source or destination of a box: a plane of a span, or the linear order if `span` is null.
struct BoxSide {
  const SpanData* span = nullptr;
  std::size_t plane = 0;
  std::size_t layer = 0;  ///< The index of the current layer among the plane's layers.

  [[nodiscard]] const PlaneLayout& layout() const { return span->cache->layouts[plane]; }
  [[nodiscard]] const Strides* strides() const {
    return span == nullptr ? nullptr : &layout().strides[layout().strides_of[layer]];
  }
  /// Advances to the layer with this id, which the plane must have.
  void seek(int id) {
    if (span == nullptr) return;
    const std::vector<int>& ids = span->spec(plane).layers;
    while (ids[layer] != id) ++layer;
  }
};

BoxSide same_plane_in(const SpanData& destination, const PlaneSpec& plane) {
  return {.span = &destination,
          .plane = static_cast<std::size_t>(find_plane(destination.cache->spec, plane.name))};
}

}  // namespace

/// Turns boxes into pieces, and lays out the plan's image.
class PlanBuilder {
 public:
  explicit PlanBuilder(bool by_layer = false) : by_layer_(by_layer) {}

  void add(const PlaneSpec& spec, const Box& box, BoxSide source, BoxSide destination) {
    linear_bytes_ = (linear_bytes_ + kBoxAlignment - 1) / kBoxAlignment * kBoxAlignment;
    const std::int64_t row_bytes = box.heads.size() * cell_bytes(spec);
    const std::int64_t max_rows = kMaxPieceBytes / row_bytes;
    const auto max_layers =
        static_cast<std::size_t>(std::max<std::int64_t>(1, max_rows / box.rows.count));

    // One piece covers consecutive layers as long as their strides are equal and the piece stays
    // within its size limit.
    for (std::size_t next = 0; next < box.layers.size();) {
      source.seek(box.layers[next]);
      destination.seek(box.layers[next]);
      const std::span<const int> left = std::span(box.layers).subspan(next);
      const std::span<const int> layers = left.first(
          std::min({max_layers, same_strides(source, left), same_strides(destination, left)}));
      Piece piece;
      piece.is_bf16 = is_bf16(spec.dtype);
      piece.row_bytes = Divider::by(row_bytes);
      piece.first_row = static_cast<std::uint32_t>(box.rows.first);
      piece.period = static_cast<std::uint32_t>(box.rows.period);
      piece.run = Divider::by(box.rows.run);
      auto bits = static_cast<std::uint64_t>(
          merge_axes(piece, spec, box.heads.size(), source.strides(), destination.strides()));
      bits |= fill_side(piece.source, source, layers, box);
      bits |= fill_side(piece.destination, destination, layers, box);
      piece.word_bytes = widest_word(bits);
      for (std::int64_t first = 0; first < box.rows.count; first += max_rows) {
        const std::int64_t rows = std::min(max_rows, box.rows.count - first);
        piece.first_index = static_cast<std::uint32_t>(first);
        piece.rows = Divider::by(rows);
        piece.bytes = static_cast<std::uint32_t>(std::ssize(layers) * rows * row_bytes);
        piece.linear_start = linear_bytes_;
        linear_bytes_ += piece.bytes;
        if (by_layer_) add_steps(layers, static_cast<std::uint32_t>(rows * row_bytes));
        pieces_.push_back(piece);
      }
      next += layers.size();
    }
  }

  [[nodiscard]] std::uint32_t pieces() const { return static_cast<std::uint32_t>(pieces_.size()); }

  Plan finish() {
    const std::size_t bases_start = pieces_.size() * sizeof(Piece);
    const std::size_t tables_start = bases_start + bases_.size() * sizeof(std::uint64_t);
    std::size_t size = tables_start;
    for (UsedTable& table : tables_)
      table.offset = std::exchange(size, size + table.blocks().size_bytes());
    require(size <= std::numeric_limits<std::uint32_t>::max(), "the plan would take ", size,
            " B; the limit is 4 GiB");
    for (Piece& piece : pieces_) {
      for (PieceSide* side : {&piece.source, &piece.destination}) {
        if (side->bases == 0) continue;
        side->bases =
            static_cast<std::uint32_t>(bases_start + (side->bases - 1) * sizeof(std::uint64_t));
        const UsedTable& table = tables_[side->table];
        side->table = static_cast<std::uint32_t>(table.offset);
        side->first_entry += static_cast<std::uint32_t>(table.entries.start);
      }
    }
    Plan plan;
    plan.pieces_ = pieces();
    plan.linear_bytes_ = linear_bytes_;
    plan.image_.reserve(size);
    const auto append = [&](const auto& items) {
      const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
      plan.image_.insert(plan.image_.end(), bytes.begin(), bytes.end());
    };
    append(pieces_);
    append(bases_);
    for (const UsedTable& table : tables_) append(table.blocks());
    order_steps(plan);
    return plan;
  }

 private:
  using LayerStep = std::pair<int, PlanStep>;

  /// The entries of a table that the plan uses. Only these go into the image, because one wave may
  /// cover a small part of its request.
  struct UsedTable {
    const TableSlice* whole = nullptr;
    Range entries;           ///< Indices into `whole->blocks`.
    std::size_t offset = 0;  ///< The offset in the image.

    [[nodiscard]] std::span<const std::uint32_t> blocks() const {
      return std::span(whole->blocks)
          .subspan(static_cast<std::size_t>(entries.start),
                   static_cast<std::size_t>(entries.size()));
    }
  };

  /// Adds a step for each layer of the piece that is about to be appended.
  void add_steps(std::span<const int> layers, std::uint32_t layer_bytes) {
    PlanStep step{.piece = pieces()};
    for (const int layer : layers) {
      step.start = std::exchange(step.stop, step.stop + layer_bytes);
      steps_.emplace_back(layer, step);
      ++step.layer;
    }
  }

  void order_steps(Plan& plan) {
    std::ranges::sort(
        steps_, {}, [](const LayerStep& each) { return std::pair(each.first, each.second.piece); });
    plan.steps_.reserve(steps_.size());
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      PlanStep& step = plan.steps_.emplace_back(steps_[i].second);
      if (i + 1 < steps_.size() && steps_[i + 1].first == steps_[i].first) continue;
      plan.layers_.push_back(steps_[i].first);
      step.layers_done = static_cast<std::uint32_t>(plan.layers_.size());
    }
  }

  /// How many leading `layers` have the same strides as the first.
  static std::size_t same_strides(BoxSide box_side, std::span<const int> layers) {
    if (box_side.span == nullptr || box_side.layout().strides.size() == 1) return layers.size();
    const Strides* first = box_side.strides();
    const auto other = std::ranges::find_if(layers, [&](int id) {
      box_side.seek(id);
      return box_side.strides() != first;
    });
    return static_cast<std::size_t>(other - layers.begin());
  }

  /// Fills in `side`, and returns the bitwise OR of its bases and strides. Until `finish` turns
  /// them into image offsets, `side.bases` is a 1-based index and `side.table` a 0-based index.
  std::uint64_t fill_side(PieceSide& side, BoxSide box_side, std::span<const int> layers,
                          const Box& box) {
    if (box_side.span == nullptr) return 0;
    const PlaneSpec& spec = box_side.span->spec(box_side.plane);
    const Strides& strides = *box_side.strides();
    const TableSlice& table = box_side.span->tables[box_side.span->planes[box_side.plane].table];
    const RowShard row_shard = box_side.span->row_shard(box_side.plane);
    const std::int64_t blocks = blocks_per_entry(spec, box_side.layout());
    const std::int64_t rows = box_side.layout().rows_per_block;
    // If the rows of a table entry are evenly spaced throughout, treat its blocks as one block.
    const bool evenly_spaced = blocks == 1 || rows == 1 || strides.block == rows * strides.row;
    side.entry_stride = blocks * strides.block;
    side.block_stride = evenly_spaced ? 0 : strides.block;
    side.row_stride = rows == 1 ? strides.block : strides.row;
    side.rows_per_entry = Divider::by(blocks * rows);
    side.rows_per_block = evenly_spaced ? side.rows_per_entry : Divider::by(rows);
    side.shard_period = Divider::by(row_shard.period());
    side.shard_run = static_cast<std::uint32_t>(row_shard.run);
    side.shard_offset = static_cast<std::uint32_t>(row_shard.rank * row_shard.run);
    side.first_entry = spec.state ? 0 : static_cast<std::uint32_t>(table.first_entry);
    const auto entry_of = [&](std::int64_t index) {
      return row_shard.before(box.rows.at(index)) / (blocks * rows) - side.first_entry;
    };
    side.table = use_table(table, {.start = entry_of(0), .stop = entry_of(box.rows.count - 1) + 1});

    const std::size_t start = bases_.size();
    std::uint64_t bits = stride_bits(side);
    const auto head_offset =
        static_cast<std::uint64_t>((box.heads.start - spec.heads.start) * strides.head);
    for (const int id : layers) {
      box_side.seek(id);
      bits |= bases_.emplace_back(box_side.span->cache->bases[box_side.plane][box_side.layer] +
                                  head_offset);
    }
    side.bases = static_cast<std::uint32_t>(share_bases(start) + 1);
    return bits;
  }

  /// Deduplicates the bases from `start` on against those of an earlier piece. Returns the index at
  /// which the bases now start.
  std::size_t share_bases(std::size_t start) {
    const std::span<const std::uint64_t> all = bases_;
    const std::span<const std::uint64_t> added = all.subspan(start);
    std::size_t& earlier = starts_.try_emplace(added.front(), start).first->second;
    if (earlier + added.size() <= start &&
        std::ranges::equal(added, all.subspan(earlier, added.size()))) {
      bases_.resize(start);
    } else {
      earlier = start;
    }
    return earlier;
  }

  /// Records that the plan uses `entries` of `table`. Returns the table's index in `tables_`.
  std::uint32_t use_table(const TableSlice& table, Range entries) {
    const auto [known, fresh] =
        indices_.try_emplace(&table, static_cast<std::uint32_t>(tables_.size()));
    if (fresh) tables_.push_back({.whole = &table, .entries = entries});
    Range& used = tables_[known->second].entries;
    used = {.start = std::min(used.start, entries.start),
            .stop = std::max(used.stop, entries.stop)};
    return known->second;
  }

  bool by_layer_;
  std::vector<LayerStep> steps_;
  std::vector<Piece> pieces_;
  std::vector<std::uint64_t> bases_;
  /// From a piece's first base address to its index in `bases_`.
  std::unordered_map<std::uint64_t, std::size_t> starts_;
  std::vector<UsedTable> tables_;
  std::map<const TableSlice*, std::uint32_t> indices_;  ///< Indices into `tables_`.
  std::uint64_t linear_bytes_ = 0;
};

Plan Plan::copy(std::span<const SpanPtr> sources, std::span<const Share> shares,
                const SpanData& destination) {
  // Short rows copy slowly, so they go first. If they came last, most of the GPU would sit idle
  // waiting for them.
  PlanBuilder builder;
  for (const bool short_rows : {true, false}) {
    for (std::size_t i = 0; i < shares.size(); ++i) {
      for (const Box& box : shares[i].boxes) {
        const PlaneSpec& spec = sources[i]->spec(box.plane);
        if ((box.heads.size() * cell_bytes(spec) < kShortRowBytes) != short_rows) continue;
        builder.add(spec, box, {.span = sources[i].get(), .plane = box.plane},
                    same_plane_in(destination, spec));
      }
    }
  }
  return builder.finish();
}

Plan Plan::gather(const SpanData& source, const std::vector<Box>& boxes) {
  PlanBuilder builder;
  for (const Box& box : boxes) {
    builder.add(source.spec(box.plane), box, {.span = &source, .plane = box.plane}, {});
  }
  return builder.finish();
}

Plan Plan::scatter(const SpanData& source, const std::vector<Box>& boxes,
                   const SpanData& destination) {
  PlanBuilder builder;
  for (const Box& box : boxes) {
    const PlaneSpec& spec = source.spec(box.plane);
    builder.add(spec, box, {}, same_plane_in(destination, spec));
  }
  return builder.finish();
}

Plan Plan::by_layer(std::span<const BoxMove> moves) {
  PlanBuilder builder(true);
  std::vector<std::uint32_t> move_of_piece;
  for (std::uint32_t index = 0; index < moves.size(); ++index) {
    const BoxMove& move = moves[index];
    builder.add(move.source->spec(move.source_plane), move.box,
                {.span = move.source, .plane = move.source_plane},
                {.span = move.destination, .plane = move.destination_plane});
    move_of_piece.resize(builder.pieces(), index);
  }
  Plan plan = builder.finish();
  plan.move_of_piece_ = std::move(move_of_piece);
  return plan;
}

std::vector<PlanStep> Plan::steps() const {
  if (!steps_.empty()) return steps_;
  std::vector<PlanStep> whole(pieces_);
  for (std::uint32_t i = 0; i < pieces_; ++i)
    whole[i] = {.piece = i, .stop = view().piece(i).bytes};
  return whole;
}

std::uint64_t Plan::payload_bytes() const {
  std::uint64_t bytes = 0;
  for (std::uint32_t i = 0; i < pieces_; ++i) bytes += view().piece(i).bytes;
  return bytes;
}

Chunk Plan::chunk(std::uint64_t index, std::uint64_t chunk_bytes) const {
  return {.start = index * chunk_bytes, .stop = std::min(linear_bytes_, (index + 1) * chunk_bytes)};
}

}  // namespace kvferry::detail
