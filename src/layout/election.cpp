#include "layout/election.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <set>
#include <string>

#include "layout/limits.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

/// A source that holds part of the plane being split.
struct Holder {
  std::size_t source;
  std::uint32_t plane;
  Range heads;
  Range rows;
  RowShard row_shard;
  const std::vector<int>* layers;
};

/// A box of cells that all have the same holders. `assign_layers` picks the sources among those.
struct UnassignedBox {
  std::span<const int> layers;
  Range heads;
  RowSet rows;
  std::uint64_t layer_bytes;
  std::vector<Holder> candidates;
};

/// How the assignment of rows to context-parallel ranks repeats within a range of rows.
struct ShardPattern {
  std::int64_t period = 1;
  std::int64_t longest_run = 0;
};

Range heads_of(const PlaneSpec& plane) {
  return {.start = plane.heads.start, .stop = plane.heads.stop};
}

/// The names of the planes that the sources include, for a message.
std::string offered_planes(std::span<const SpanPtr> sources) {
  std::set<std::string> names;
  for (const SpanPtr& source : sources) {
    for (std::size_t plane = 0; plane < source->planes.size(); ++plane) {
      if (!source->planes[plane].layers.empty()) names.insert(source->spec(plane).name);
    }
  }
  std::string listed;
  for (const std::string& name : names) listed += concat(listed.empty() ? "'" : ", '", name, "'");
  return listed.empty() ? "none" : listed;
}

/// Splits `whole` wherever a holder's `range` starts or stops.
std::vector<Range> split_at_holders(Range whole, const std::vector<Holder>& holders,
                                    Range Holder::* range) {
  std::vector<std::int64_t> cuts{whole.start, whole.stop};
  for (const Holder& holder : holders) {
    for (const std::int64_t edge : {(holder.*range).start, (holder.*range).stop}) {
      if (edge > whole.start && edge < whole.stop) cuts.push_back(edge);
    }
  }
  std::ranges::sort(cuts);
  std::vector<Range> parts;
  for (std::size_t i = 1; i < cuts.size(); ++i) {
    if (cuts[i] > cuts[i - 1]) parts.push_back({.start = cuts[i - 1], .stop = cuts[i]});
  }
  return parts;
}

/// Splits one plane of the destination by layers, heads and rows, into boxes whose cells all have
/// the same holders.
class PlaneSplitter {
 public:
  PlaneSplitter(std::span<const SpanPtr> sources, const SpanData& destination, std::size_t plane,
                std::vector<UnassignedBox>& unassigned)
      : sources_(sources),
        destination_(&destination),
        plane_(plane),
        spec_(&destination.spec(plane)),
        row_shard_(destination.row_shard(plane)),
        unassigned_(&unassigned) {}

  void run() {
    const std::vector<Holder> holders = find_holders();
    std::span<const int> layers = destination_->planes[plane_].layers;
    while (!layers.empty()) {
      std::vector<Holder> layer_holders;
      std::size_t count = layers.size();
      for (const Holder& holder : holders) {
        // Extend the run of layers while this holder has either all of them or none.
        const auto at = std::ranges::lower_bound(*holder.layers, layers.front());
        const auto end = holder.layers->end();
        if (at == end) continue;
        const bool has = *at == layers.front();
        const auto stop = has ? std::mismatch(layers.begin(), layers.end(), at, end).first
                              : std::ranges::lower_bound(layers, *at);
        count = std::min(count, static_cast<std::size_t>(stop - layers.begin()));
        if (has) layer_holders.push_back(holder);
      }
      divide_heads_and_rows(layers.first(count), layer_holders);
      layers = layers.subspan(count);
    }
  }

 private:
  [[nodiscard]] std::vector<Holder> find_holders() const {
    std::vector<Holder> holders;
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      const SpanData& source = *sources_[i];
      const int found = find_plane(source.cache->spec, spec_->name);
      if (found < 0) continue;
      const auto plane = static_cast<std::uint32_t>(found);
      if (source.planes[plane].layers.empty()) continue;
      const PlaneSpec& spec = source.spec(plane);
      require_compatible(spec, *spec_);
      const bool needs_equal_stops = spec.state || spec.window > 0 || spec_->window > 0;
      require_match(!needs_equal_stops || source.tokens.stop == destination_->tokens.stop,
                    "plane '", spec.name, "': with ", spec.state ? "state" : "a window",
                    " the stops must be equal, but tokens stop at ", source.tokens.stop,
                    " at the source and ", destination_->tokens.stop, " at the destination");
      holders.push_back({.source = i,
                         .plane = plane,
                         .heads = heads_of(spec),
                         .rows = source.rows(plane),
                         .row_shard = source.row_shard(plane),
                         .layers = &source.planes[plane].layers});
    }
    return holders;
  }

  void divide_heads_and_rows(std::span<const int> layers,
                             const std::vector<Holder>& layer_holders) {
    const std::vector<Range> row_parts =
        split_at_holders(destination_->rows(plane_), layer_holders, &Holder::rows);
    std::vector<Holder> holders;
    for (const Range heads : split_at_holders(heads_of(*spec_), layer_holders, &Holder::heads)) {
      for (const Range rows : row_parts) {
        holders.clear();
        std::ranges::copy_if(layer_holders, std::back_inserter(holders), [&](const Holder& holder) {
          return contains(holder.heads, heads) && contains(holder.rows, rows);
        });
        divide_runs(layers, heads, rows, holders);
      }
    }
  }

  // When shards with long runs meet shards with short runs, their common period yields very many
  // boxes. Cutting the rows at the long runs first may yield fewer, because within one long run
  // only the short runs repeat.
  void divide_runs(std::span<const int> layers, Range heads, Range rows,
                   const std::vector<Holder>& holders) {
    const ShardPattern all = shard_pattern(rows, holders, kMaxTokens + 1);
    const std::int64_t run = all.longest_run;
    const ShardPattern within = shard_pattern(rows, holders, run);
    if (within.longest_run == 0 || (rows.size() / run + 2) * within.period >= all.period) {
      walk_period(layers, heads, rows, holders, all.period);
      return;
    }
    for (std::int64_t start = rows.start; start < rows.stop;) {
      const Range part{.start = start, .stop = std::min(rows.stop, (start / run + 1) * run)};
      walk_period(layers, heads, part, holders, shard_pattern(part, holders, run).period);
      start = part.stop;
    }
  }

  /// The pattern of those shards whose runs are shorter than `limit` and end within `rows`.
  [[nodiscard]] ShardPattern shard_pattern(Range rows, const std::vector<Holder>& holders,
                                           std::int64_t limit) const {
    ShardPattern found;
    const auto add = [&](const RowShard& row_shard) {
      if (!row_shard.sharded() || row_shard.run >= limit ||
          row_shard.run_end(rows.start) >= rows.stop)
        return;
      found.longest_run = std::max(found.longest_run, row_shard.run);
      if (found.period < rows.size()) found.period = std::lcm(found.period, row_shard.period());
    };
    add(row_shard_);
    for (const Holder& holder : holders) add(holder.row_shard);
    found.period = found.period == 1 ? rows.size() : std::min(found.period, rows.size());
    return found;
  }

  // The holders of a row repeat with the shards' common period. So only one period is walked, and
  // each box found in it also covers its repeats in later periods.
  void walk_period(std::span<const int> layers, Range heads, Range rows,
                   const std::vector<Holder>& holders, std::int64_t period) {
    const std::int64_t end = rows.start + period;
    for (std::int64_t row = row_shard_.global(row_shard_.before(rows.start)); row < end;) {
      std::int64_t next = row_shard_.sharded() ? std::min(end, row_shard_.run_end(row)) : end;
      std::vector<Holder> candidates;
      for (const Holder& holder : holders) {
        if (holder.row_shard.sharded()) next = std::min(next, holder.row_shard.run_end(row));
        if (holder.row_shard.holds(row)) candidates.push_back(holder);
      }
      if (candidates.empty()) fail_uncovered(layers.front(), heads.start, row);
      const std::int64_t run = next - row;
      const std::int64_t left = rows.stop - row;
      const std::int64_t count = left / period * run + std::min(run, left % period);
      unassigned_->push_back(
          {.layers = layers,
           .heads = heads,
           .rows = {.first = row, .count = count, .run = run, .period = period},
           .layer_bytes = static_cast<std::uint64_t>(count * heads.size() * cell_bytes(*spec_)),
           .candidates = std::move(candidates)});
      row = row_shard_.global(row_shard_.before(next));
    }
  }

  [[noreturn]] void fail_uncovered(int layer, std::int64_t head, std::int64_t row) const {
    throw UncoveredError(concat(
        "no source holds plane '", spec_->name, "', layer ", layer, ", head ", head,
        spec_->state ? "" : concat(", token ", row * spec_->tokens_per_row),
        find_holders().empty() ? "; the sources' planes are " + offered_planes(sources_) : ""));
  }

  std::span<const SpanPtr> sources_;
  const SpanData* destination_;
  std::size_t plane_;
  const PlaneSpec* spec_;
  RowShard row_shard_;
  std::vector<UnassignedBox>* unassigned_;
};

/// Assigns the box's layers to the least loaded candidates. Each candidate gets consecutive layers.
void assign_layers(const UnassignedBox& box, std::vector<Share>& shares) {
  const auto load = [&](const Holder& holder) -> std::uint64_t& {
    return shares[holder.source].bytes;
  };
  std::vector<std::size_t> counts(box.candidates.size());
  for (std::size_t i = 0; i < box.layers.size(); ++i) {
    const auto least_loaded = std::ranges::min_element(box.candidates, {}, load);
    load(*least_loaded) += box.layer_bytes;
    ++counts[static_cast<std::size_t>(least_loaded - box.candidates.begin())];
  }
  std::span<const int> layers = box.layers;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] == 0) continue;
    const std::span<const int> assigned = layers.first(counts[i]);
    shares[box.candidates[i].source].boxes.push_back({.plane = box.candidates[i].plane,
                                                      .layers = {assigned.begin(), assigned.end()},
                                                      .heads = box.heads,
                                                      .rows = box.rows});
    layers = layers.subspan(counts[i]);
  }
}

bool holds_rows(const SpanData& span, std::size_t plane, const RowSet& rows) {
  const auto within_limits = [](std::int64_t value) { return value >= 1 && value <= kMaxTokens; };
  if (rows.first < 0 || rows.first > kMaxTokens || !within_limits(rows.count) ||
      !within_limits(rows.run) || !within_limits(rows.period) || rows.period < rows.run) {
    return false;
  }
  if (!contains(span.rows(plane), {.start = rows.first, .stop = rows.at(rows.count - 1) + 1})) {
    return false;
  }
  const RowShard row_shard = span.row_shard(plane);
  if (!row_shard.sharded()) return true;
  const std::int64_t end = row_shard.run_end(rows.first);
  return row_shard.holds(rows.first) &&
         (rows.at(rows.count - 1) < end ||
          (rows.first + rows.run <= end && rows.period % row_shard.period() == 0));
}

}  // namespace

std::vector<Share> elect(std::span<const SpanPtr> sources, const SpanData& destination) {
  const std::string& model = destination.cache->spec.model;
  for (const SpanPtr& source : sources) {
    require_match(source->cache->spec.model == model, "the model is '", source->cache->spec.model,
                  "' at the source and '", model, "' at the destination");
  }
  std::vector<UnassignedBox> unassigned;
  for (std::size_t plane = 0; plane < destination.planes.size(); ++plane) {
    if (!destination.planes[plane].layers.empty())
      PlaneSplitter(sources, destination, plane, unassigned).run();
  }
  // Assign cells with a single holder first, so that the other cells can even out the load.
  std::vector<Share> shares(sources.size());
  for (const bool has_choice : {false, true}) {
    for (const UnassignedBox& box : unassigned) {
      if ((box.candidates.size() > 1) == has_choice) assign_layers(box, shares);
    }
  }
  return shares;
}

std::vector<Share> elect_local(std::span<const SpanPtr> sources, const SpanData& destination) {
  require(!sources.empty(), "there are no sources; expected one span or more");
  require_writable(destination);
  for (const SpanPtr& source : sources) require_apart(*source, destination);
  return elect(sources, destination);
}

std::uint64_t require_within_span(const std::vector<Box>& boxes, const SpanData& span) {
  std::uint64_t bytes = 0;
  for (const Box& box : boxes) {
    require(box.plane < span.planes.size() && !box.layers.empty() &&
                std::ranges::is_sorted(box.layers) &&
                std::ranges::includes(span.planes[box.plane].layers, box.layers) &&
                box.heads.start < box.heads.stop &&
                contains(heads_of(span.spec(box.plane)), box.heads) &&
                holds_rows(span, box.plane, box.rows),
            "it asks for cells that are not on offer");
    bytes += box.layers.size() * static_cast<std::uint64_t>(box.rows.count * box.heads.size() *
                                                            cell_bytes(span.spec(box.plane)));
    require(bytes <= span.bytes, "it asks for more than is on offer");
  }
  return bytes;
}

}  // namespace kvferry::detail
