#include "layout/readiness.hpp"

#include <map>
#include <tuple>

#include "support/checks.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using detail::Box;
using detail::Readiness;
using detail::SpanData;

/// Plane, layer, row and first head.
using Cell = std::tuple<std::uint32_t, int, std::int64_t, std::int64_t>;

void list(const std::vector<Box>& boxes, std::map<Cell, int>& cells) {
  for (const Box& box : boxes) {
    for (const int layer : box.layers) {
      for (std::int64_t i = 0; i < box.rows.count; ++i)
        ++cells[{box.plane, layer, box.rows.at(i), box.heads.start}];
    }
  }
}

/// The cells of `all` whose last token is below their layer's entry in `stops`.
std::map<Cell, int> written(std::map<Cell, int> all, const SpanData& span,
                            std::map<int, std::int64_t>& stops) {
  std::erase_if(all, [&](const auto& entry) {
    const auto [plane, layer, row, head] = entry.first;
    const PlaneSpec& spec = span.spec(plane);
    const std::int64_t needed = spec.state ? span.tokens.stop : (row + 1) * spec.tokens_per_row;
    return !stops.contains(layer) || stops[layer] < needed;
  });
  return all;
}

void take_in_waves(const detail::Share& share, const SpanData& span, Random& random) {
  std::map<Cell, int> all;
  list(share.boxes, all);
  std::map<Cell, int> taken;
  std::map<int, std::int64_t> stops;
  Readiness ready;
  while (taken != all) {
    const Readiness before = ready;
    const Box& box = share.boxes[random.below(share.boxes.size())];
    const int layer = box.layers[random.below(box.layers.size())];
    const std::int64_t stop =
        random.one_in(3) ? span.tokens.stop : random.between(0, span.tokens.stop);
    ready.merge({.marks = {{.layer = layer, .stop = stop}}});
    stops[layer] = std::max(stops[layer], stop);

    const detail::Share wave = newly_ready(share, span, before, ready);
    ASSERT_EQ(require_within_span(wave.boxes, span), wave.bytes);
    ASSERT_TRUE(covers(ready, wave.boxes, span));
    ASSERT_EQ(covers(before, wave.boxes, span), wave.bytes == 0);
    list(wave.boxes, taken);
    ASSERT_TRUE(taken == written(all, span, stops));
  }
}

TEST(Readiness, WavesHoldEachCellOnceAndAsSoonAsItIsWritten) {
  for (std::uint64_t seed = 0; seed < 300 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario = random_scenario(70000 + seed, {}, {});
    const std::vector<detail::SpanPtr> sources = detail::Access::data(scenario.sources);
    const auto shares = elect(sources, *detail::Access::data(scenario.target));
    Random random(seed);
    for (std::size_t i = 0; i < shares.size(); ++i) take_in_waves(shares[i], *sources[i], random);
  }
}

}  // namespace
}  // namespace kvferry::test
