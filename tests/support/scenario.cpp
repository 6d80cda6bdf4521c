#include "support/scenario.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <string>
#include <utility>

namespace kvferry::test {
namespace {

constexpr int kDraftLayer = 40;

/// The whole logical array, and a request.
struct Model {
  std::vector<PlaneShape> planes;
  int layers = 1;
  std::int64_t tokens_per_row = 1;  ///< The largest among the planes.
  bool anchored = false;            ///< Some plane has state or a window.
  Range tokens;
  bool paged = false;
};

/// How many ways the sources split each axis.
struct Parallelism {
  std::int64_t heads = 1;
  std::int64_t layers = 1;
  std::int64_t context = 1;
  std::int64_t halves = 1;

  [[nodiscard]] std::int64_t ranks() const { return heads * layers * context * halves; }
};

PlaneShape random_plane(const std::string& name, Random& random) {
  const std::int64_t bytes = random.among({1, 1, 2, 2, 3, 4, 8, 16});
  const std::int64_t total = random.among({1, 2, 4, 8});
  PlaneShape plane{.name = name,
                   .dtype = {.name = "bytes" + std::to_string(bytes), .bytes = bytes},
                   .dims = {},
                   .heads = heads(0, total, total),
                   .replicated = total <= 2 && random.one_in(2),
                   .state = random.one_in(8)};
  const std::int64_t dims = random.among({0, 1, 1, 1, 1, 2, 2, 3, 4});
  for (std::int64_t i = 0; i < dims; ++i) {
    plane.dims.push_back(dims == 1 ? random.among({1, 5, 8, 16, 32}) : random.between(1, 7 - dims));
  }
  if (plane.state) return plane;
  plane.tokens_per_row = random.among({1, 1, 1, 2, 4});
  if (random.one_in(8)) plane.window = random.between(1, 40);
  return plane;
}

Model random_model(Random& random, std::int64_t page_tokens) {
  Model model;
  model.layers = static_cast<int>(random.between(1, 5));
  for (std::int64_t i = random.between(1, 3); i > 0; --i) {
    PlaneShape plane = random_plane("plane" + std::to_string(i), random);
    plane.layers.clear();
    for (int layer = 0; layer < model.layers; ++layer) {
      if (model.planes.empty() || !random.one_in(3)) plane.layers.push_back(layer);
    }
    if (plane.layers.empty()) continue;
    model.tokens_per_row = std::max(model.tokens_per_row, plane.tokens_per_row);
    model.anchored = model.anchored || plane.state || plane.window.has_value();
    model.planes.push_back(std::move(plane));
  }
  model.tokens.stop = random.between(1, 70);
  model.paged = page_tokens > 0;
  if (model.paged) model.tokens.stop = (model.tokens.stop / page_tokens + 1) * page_tokens;
  model.tokens.start = random.one_in(2) ? 0 : random.between(0, model.tokens.stop);
  return model;
}

/// Chooses what each rank decides for itself: blocks, groups and the order of axes.
void choose_layout(PlaneShape& plane, Random& random) {
  plane.rows = plane.state ? 1 : random.among({1, 2, 3, 4, 7, 16});
  if (random.one_in(4)) {
    plane.block_tokens = plane.rows * plane.tokens_per_row * random.between(1, 3);
  }
  if (plane.state || random.one_in(3)) plane.group = plane.name;

  std::vector<std::string> axes;
  axes.emplace_back("block");
  if (plane.rows > 1 || (!plane.state && random.one_in(2))) axes.emplace_back("token");
  if (plane.heads.stop - plane.heads.start > 1 || random.one_in(2)) axes.emplace_back("head");
  axes.insert(axes.end(), plane.dims.size(), "dim");
  if (random.one_in(3)) random.shuffle(axes);
  plane.axes.clear();
  for (const std::string& axis : axes) plane.axes += axis + " ";
}

RankShape finish_rank(std::vector<PlaneShape> planes, const Model& model, TokenShard shard,
                      Random& random) {
  std::erase_if(planes, [](const PlaneShape& plane) { return plane.layers.empty(); });
  for (PlaneShape& plane : planes) choose_layout(plane, random);
  random.shuffle(planes);
  return {.planes = std::move(planes),
          .tokens = model.tokens.stop + 8,
          .token_shard = shard,
          .irregular = !random.one_in(4),
          .seed = random.bits()};
}

Parallelism random_parallelism(const Model& model, Random& random) {
  while (true) {
    const Parallelism ways{.heads = random.among({1, 2, 4}),
                           .layers = model.layers > 1 ? random.between(1, 2) : 1,
                           .context = random.among({1, 1, 2, 3, 4}),
                           .halves = !model.anchored && random.one_in(3) ? 2 : 1};
    if (std::cmp_less_equal(ways.ranks(), Scenario::kMaxSources)) return ways;
  }
}

std::vector<PlaneShape> share_of(const Model& model, const Parallelism& ways,
                                 std::int64_t head_rank, std::int64_t stage) {
  std::vector<PlaneShape> planes = model.planes;
  for (PlaneShape& plane : planes) {
    std::erase_if(plane.layers,
                  [&](int layer) { return layer * ways.layers / model.layers != stage; });
    if (plane.replicated) continue;
    const std::int64_t total = plane.heads.total;
    const std::int64_t first = head_rank * total / ways.heads;
    plane.heads = heads(first, first + std::max<std::int64_t>(1, total / ways.heads), total);
  }
  return planes;
}

void add_sources(Scenario& scenario, const Model& model, Device device, Random& random) {
  const Parallelism ways = random_parallelism(model, random);
  const std::int64_t run = model.tokens_per_row * random.among({1, 2, 3, 8});
  const Range held = range(model.paged ? 0 : random.between(0, model.tokens.start),
                           model.tokens.stop + (model.anchored ? 0 : random.between(0, 8)));
  const std::int64_t middle = random.between(held.start, held.stop);
  std::vector<std::int64_t> order(static_cast<std::size_t>(ways.ranks()));
  std::iota(order.begin(), order.end(), 0);
  random.shuffle(order);
  for (std::int64_t rank : order) {
    const auto digit = [&](std::int64_t base) { return std::exchange(rank, rank / base) % base; };
    const std::int64_t head_rank = digit(ways.heads);
    const std::int64_t stage = digit(ways.layers);
    const TokenShard shard{.rank = digit(ways.context), .size = ways.context, .run = run};
    Range tokens = held;
    if (ways.halves == 2) (digit(2) == 0 ? tokens.stop : tokens.start) = middle;
    const RankShape shape =
        finish_rank(share_of(model, ways, head_rank, stage), model, shard, random);
    scenario.sources.push_back(scenario.ranks.emplace_back(shape, device).hold({.tokens = tokens}));
  }
}

Scenario destination_of(const Model& model, Device device, Random& random) {
  std::vector<PlaneShape> planes = model.planes;
  for (PlaneShape& plane : planes) {
    if (plane.replicated || random.one_in(2)) continue;
    plane.heads.start = random.between(0, plane.heads.total - 1);
    plane.heads.stop = random.between(plane.heads.start + 1, plane.heads.total);
  }
  Request request{.tokens = model.tokens};
  if (random.one_in(6)) request.options.planes = {{planes[random.below(planes.size())].name}};
  if (random.one_in(4)) {
    std::vector<int> layers = planes.front().layers;
    random.shuffle(layers);
    layers.resize(1 + random.below(layers.size()));
    request.options.layers = layers;
    planes.front().layers.push_back(kDraftLayer);
  }
  const std::int64_t size = random.among({1, 1, 2, 3});
  const TokenShard shard{.rank = random.between(0, size - 1),
                         .size = size,
                         .run = model.tokens_per_row * random.among({1, 2, 5, 8})};
  Rank destination(finish_rank(std::move(planes), model, shard, random), device);
  Span target = destination.expect(request);
  return {.ranks = {},
          .sources = {},
          .destination = std::move(destination),
          .target = std::move(target)};
}

Scenario scenario_of(const Model& model, Device from, Device to, Random& random) {
  Scenario scenario = destination_of(model, to, random);
  add_sources(scenario, model, from, random);
  return scenario;
}

}  // namespace

Scenario random_scenario(std::uint64_t seed, Device from, Device to, std::int64_t page_tokens) {
  Random random(seed);
  return scenario_of(random_model(random, page_tokens), from, to, random);
}

Scenario random_bf16_scenario(std::uint64_t seed, Device from, Device to,
                              std::int64_t page_tokens) {
  const std::vector<std::vector<std::int64_t>> row_shapes{{128}, {128}, {8, 16}, {384}, {2, 64, 1}};
  Random random(seed);
  Model model = random_model(random, page_tokens);
  const auto wild_one_in = static_cast<std::uint64_t>(random.among({1 << 30, 1 << 30, 20000, 3}));
  for (PlaneShape& plane : model.planes) {
    if (random.one_in(5)) continue;
    plane.dtype = {.name = "bfloat16", .bytes = 2};
    plane.dims = row_shapes[random.below(row_shapes.size())];
    plane.wild_one_in = wild_one_in;
  }
  return scenario_of(model, from, to, random);
}

}  // namespace kvferry::test
