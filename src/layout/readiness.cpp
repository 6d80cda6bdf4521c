#include "layout/readiness.hpp"

#include <algorithm>
#include <functional>
#include <span>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

/// How many of a box's rows are written in `layer`. The written rows are always the box's first.
std::int64_t ready_rows(const Readiness& ready, int layer, const Box& box, const SpanData& span) {
  const std::int64_t stop = ready.at(layer);
  const PlaneSpec& spec = span.spec(box.plane);
  const RowSet& rows = box.rows;
  if (stop >= span.tokens.stop) return rows.count;
  if (spec.state) return 0;
  const std::int64_t past = std::max<std::int64_t>(0, stop / spec.tokens_per_row - rows.first);
  return std::min(rows.count,
                  past / rows.period * rows.run + std::min(rows.run, past % rows.period));
}

/// Adds the rows of `box` at the indices `part`. A `RowSet` must start with a whole run, so the
/// remainder of a partly taken run becomes a separate box.
void add_rows(Share& share, const Box& box, std::span<const int> layers, Range part) {
  const RowSet& all = box.rows;
  const auto add = [&](RowSet rows) {
    if (rows.count == 0) return;
    share.boxes.push_back({.plane = box.plane,
                           .layers = {layers.begin(), layers.end()},
                           .heads = box.heads,
                           .rows = rows});
  };
  const std::int64_t rest = std::min(part.size(), (all.run - part.start % all.run) % all.run);
  add({.first = all.at(part.start), .count = rest, .run = rest, .period = rest});
  add({.first = all.at(part.start + rest),
       .count = part.size() - rest,
       .run = all.run,
       .period = all.period});
}

}  // namespace

std::int64_t Readiness::at(int layer) const {
  const auto mark = std::ranges::lower_bound(marks, layer, {}, &Mark::layer);
  return mark == marks.end() || mark->layer != layer ? everywhere
                                                     : std::max(everywhere, mark->stop);
}

void Readiness::merge(const Readiness& more) {
  everywhere = std::max(everywhere, more.everywhere);
  for (const Mark& mark : more.marks) {
    const auto place = std::ranges::lower_bound(marks, mark.layer, {}, &Mark::layer);
    if (place == marks.end() || place->layer != mark.layer) {
      marks.insert(place, mark);
    } else {
      place->stop = std::max(place->stop, mark.stop);
    }
  }
}

void validate(const Readiness& ready) {
  require_within(ready.everywhere, Readiness::kNothing, kMaxTokens, "the number of ready tokens");
  for (const auto [layer, stop] : ready.marks) {
    require_within(layer, 0, kMaxLayerId, "a ready layer");
    require_within(stop, 0, kMaxTokens, "the number of ready tokens");
  }
  require(std::ranges::adjacent_find(ready.marks, std::greater_equal{}, &Readiness::Mark::layer) ==
              ready.marks.end(),
          "ready layers must ascend");
}

std::optional<int> unready_layer(const Readiness& ready, const SpanData& span) {
  if (ready.everywhere >= span.tokens.stop) return std::nullopt;
  for (const PlaneSelection& plane : span.planes) {
    for (const int layer : plane.layers) {
      if (ready.at(layer) < span.tokens.stop) return layer;
    }
  }
  return std::nullopt;
}

bool covers(const Readiness& ready, const std::vector<Box>& boxes, const SpanData& span) {
  return ready.everywhere >= span.tokens.stop || std::ranges::all_of(boxes, [&](const Box& box) {
           return std::ranges::all_of(box.layers, [&](int layer) {
             return ready_rows(ready, layer, box, span) == box.rows.count;
           });
         });
}

Share newly_ready(const Share& share, const SpanData& span, const Readiness& before,
                  const Readiness& now) {
  if (before.empty() && now.everywhere >= span.tokens.stop) return share;
  Share added;
  for (const Box& box : share.boxes) {
    const auto part_of = [&](int layer) {
      return Range{.start = ready_rows(before, layer, box, span),
                   .stop = ready_rows(now, layer, box, span)};
    };
    const std::int64_t row_bytes = box.heads.size() * cell_bytes(span.spec(box.plane));
    for (std::span<const int> left = box.layers; !left.empty();) {
      const Range part = part_of(left.front());
      const std::span<const int> same_rows(
          left.begin(), std::ranges::find_if(left, [&](int id) { return part_of(id) != part; }));
      add_rows(added, box, same_rows, part);
      added.bytes += same_rows.size() * static_cast<std::uint64_t>(part.size() * row_bytes);
      left = left.subspan(same_rows.size());
    }
  }
  return added;
}

}  // namespace kvferry::detail
