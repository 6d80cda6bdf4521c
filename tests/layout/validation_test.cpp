// Bad input is refused with a message that names the value.
#include <array>
#include <limits>

#include "kvferry/plan.hpp"
#include "support/checks.hpp"
#include "support/rank.hpp"

namespace kvferry::test {
namespace {

using Blocks = std::vector<std::int64_t>;

/// The arguments of a cache and a span of it. They are valid until a test changes them.
struct Arguments {
  Arguments() {
    for (const int layer : {0, 1}) {
      plane.layers[layer] = {.data = &memory.at(2 * static_cast<std::size_t>(layer)),
                             .dtype = {.name = "bfloat16", .bytes = 2},
                             .shape = {8, 4, 2, 256}};
    }
  }

  Array& array() { return plane.layers.at(1); }
  void reshape(const std::vector<std::int64_t>& shape) {
    for (auto& [id, each] : plane.layers) each.shape = shape;
  }
  [[nodiscard]] Span span() const {
    return Cache({plane}, options).span(blocks, tokens, narrowing);
  }

  std::vector<std::byte> memory{4};  // Only the addresses are used, never the contents.
  Plane plane{.name = "key", .heads = heads(0, 2, 2)};
  CacheOptions options;
  Blocks blocks = {3, 1, 6};
  Range tokens = range(0, 12);
  SpanOptions narrowing;
};

struct Case {
  void (*change)(Arguments&);
  Words words;
};

void check_refusals(const std::vector<Case>& cases) {
  for (const auto& [change, words] : cases) {
    Arguments arguments;
    change(arguments);
    EXPECT_TRUE(refused([&] { static_cast<void>(arguments.span()); }, words)) << words.back();
  }
}

/// Changes the destination of a plan that would otherwise be valid.
void check_destinations(ErrorCode code, const std::vector<Case>& cases) {
  for (const auto& [change, words] : cases) {
    const Arguments source;
    Arguments destination;
    change(destination);
    const auto error = error_of([&] { plan(std::array{source.span()}, destination.span()); });
    EXPECT_TRUE(is_error(error, code, words)) << words.back();
  }
}

// NOLINTBEGIN(modernize-use-designated-initializers): these are tables.

TEST(Validation, Axes) {
  check_refusals({
      {[](Arguments& a) { a.plane.axes = "block token heads dim"; }, {"'key'", "'heads'"}},
      {[](Arguments& a) { a.plane.axes = "block token token dim"; }, {"'token' twice"}},
      {[](Arguments& a) { a.plane.axes = "dim token head dim"; }, {"no block axis"}},
      {[](Arguments& a) { a.plane.axes = "block token dim"; }, {"[8, 4, 2, 256]", "3 axes"}},
      {[](Arguments& a) {
         a.plane.axes = "block head dim dim dim dim dim";
         a.reshape({8, 2, 2, 2, 2, 2, 2});
       },
       {"dim axes is 5"}},
  });
}

TEST(Validation, Arrays) {
  check_refusals({
      {[](Arguments& a) { a.plane.layers.clear(); }, {"'key'", "no layers"}},
      {[](Arguments& a) { a.plane.layers[-1] = a.array(); }, {"layer id is -1"}},
      {[](Arguments& a) { a.array().data = nullptr; }, {"layer 1", "no memory"}},
      {[](Arguments& a) { a.array().shape[1] = 0; }, {"[8, 0, 2, 256]", "empty"}},
      {[](Arguments& a) { a.array().shape[3] = 64; }, {"[8, 4, 2, 64]", "[8, 4, 2, 256]"}},
      {[](Arguments& a) { a.array().strides = {1, 2}; }, {"2 strides for 4 axes"}},
      {[](Arguments& a) {
         a.array().strides = {std::numeric_limits<std::int64_t>::min(), 1, 1, 1};
       },
       {"layer 1", "limit"}},
      {[](Arguments& a) { a.reshape({1U << 30U, 1U << 30U, 2, 1U << 30U}); }, {"layer 0", "limit"}},
      {[](Arguments& a) { a.array().dtype.name = "float16"; }, {"is float16", "is bfloat16"}},
      {[](Arguments& a) { a.array().dtype.bytes = 0; }, {"'bfloat16' is 0"}},
      {[](Arguments& a) { a.array().device = Device::gpu(1); }, {"cuda:1", "cpu"}},
  });
}

TEST(Validation, Planes) {
  check_refusals({
      {[](Arguments& a) { a.plane.name = ""; }, {"name is 0"}},
      {[](Arguments& a) { a.plane.heads.reset(); }, {"'key'", "heads and replicated"}},
      {[](Arguments& a) { a.plane.replicated = true; }, {"heads and replicated"}},
      {[](Arguments& a) { a.plane.heads = heads(0, 3, 4); }, {"2 heads", "[0, 3)"}},
      {[](Arguments& a) { a.plane.heads = heads(3, 5, 4); }, {"[3, 5)", "[0, 4)"}},
      {[](Arguments& a) { a.plane.tokens_per_row = 0; }, {"tokens_per_row is 0"}},
      {[](Arguments& a) { a.plane.window = -3; }, {"window is -3"}},
      {[](Arguments& a) { a.plane.block_tokens = 6; }, {"block_tokens is 6", "4 tokens"}},
      {[](Arguments& a) {
         a.plane.state = true;
         a.plane.window = 4;
       },
       {"state", "window"}},
      {[](Arguments& a) { a.options.token_shard.size = 0; }, {"size is 0"}},
      {[](Arguments& a) { a.options.token_shard = {.rank = 2, .size = 2}; }, {"rank is 2"}},
      {[](Arguments& a) { a.options.token_shard.run = 0; }, {"run is 0"}},
      {[](Arguments& a) {
         a.plane.tokens_per_row = 4;
         a.options.token_shard = {.size = 2, .run = 6};
       },
       {"4 tokens", "runs of 6"}},
  });
}

TEST(Validation, Spans) {
  check_refusals({
      {[](Arguments& a) { a.blocks[1] = 8; }, {"'key'", "entry 1", "block 8", "0 to 7"}},
      {[](Arguments& a) { a.blocks[2] = -1; }, {"entry 2", "block -1"}},
      {[](Arguments& a) { a.blocks[0] = 4294967296; }, {"block 4294967296"}},
      {[](Arguments& a) { a.array().shape[0] = 6; }, {"block 6", "0 to 5"}},
      {[](Arguments& a) { a.plane.block_tokens = 16; }, {"block 3", "0 to 1"}},
      {[](Arguments& a) { a.tokens.stop = 13; }, {"3 entries", "need 4"}},
      {[](Arguments& a) { a.tokens = range(5, 4); }, {"[5, 4)"}},
      {[](Arguments& a) { a.tokens.start = -1; }, {"[-1, 12)"}},
      {[](Arguments& a) { a.plane.state = true; }, {"state is one block", "3 entries"}},
      {[](Arguments& a) { a.narrowing.planes = {{"value"}}; }, {"'value'"}},
      {[](Arguments& a) { a.narrowing.layers = {{-2}}; }, {"layer id is -2"}},
  });
}

TEST(Validation, DestinationsMustBeWritable) {
  check_destinations(
      ErrorCode::invalid_argument,
      {
          {[](Arguments& a) { a.blocks = {4, 2, 4}; }, {"'key'", "block 4 twice"}},
          {[](Arguments& a) { a.array().read_only = true; }, {"layer 1 is read-only"}},
          {[](Arguments& a) { a.array().strides = {2048, 0, 256, 1}; }, {"layer 1", "overlap"}},
          {[](Arguments& a) { a.array() = a.plane.layers.at(0); },
           {"layer 1", "same array as layer 0"}},
      });
}

TEST(Validation, LayersThatShareAnArrayMayBeReadOrLeftOut) {
  Arguments source;
  Arguments destination;
  source.array() = source.plane.layers.at(0);
  EXPECT_EQ(plan(std::array{source.span()}, destination.span()).bytes, 2U * 12 * 1024);
  destination.array() = destination.plane.layers.at(0);
  destination.narrowing.layers = {{1}};
  EXPECT_EQ(plan(std::array{source.span()}, destination.span()).bytes, 12U * 1024);
}

TEST(Validation, TheTwoSidesMustAgree) {
  check_destinations(
      ErrorCode::mismatch,
      {
          {[](Arguments& a) { a.reshape({8, 4, 2, 264}); }, {"'key'", "512 B", "528 B"}},
          {[](Arguments& a) { a.plane.layers[0].dtype.name = a.array().dtype.name = "float16"; },
           {"'key'", "bfloat16 at the source", " float16 at the destination"}},
          {[](Arguments& a) {
             a.plane.axes += " dim";
             a.reshape({8, 4, 2, 16, 16});
           },
           {"[256]", "[16, 16]"}},
          {[](Arguments& a) { a.plane.format = "rotated"; }, {"''", "'rotated'"}},
          {[](Arguments& a) { a.options.model = "org/other"; }, {"'org/other'"}},
          {[](Arguments& a) { a.plane.heads = heads(0, 2, 4); }, {"heads is 2", "and 4"}},
          {[](Arguments& a) { a.plane.tokens_per_row = 2; }, {"tokens_per_row is 1", "and 2"}},
          {[](Arguments& a) {
             a.plane.window = 4;
             a.tokens.stop = 11;
           },
           {"window", "12", "11"}},
      });
}

TEST(Validation, TheSourcesMustCoverTheDestination) {
  check_destinations(
      ErrorCode::mismatch,
      {
          {[](Arguments& a) { a.plane.name = "value"; }, {"'value'", "layer 0", "head 0"}},
          {[](Arguments& a) { (a.plane.layers[7] = a.array()).data = &a.memory.back(); },
           {"'key'", "layer 7"}},
          {[](Arguments& a) {
             a.blocks.push_back(0);
             a.tokens.stop = 14;
           },
           {"token 12"}},
      });
}

// NOLINTEND(modernize-use-designated-initializers)

TEST(Validation, AMissingHeadOrContextRankIsNamed) {
  const Request request{.tokens = range(0, 16)};
  const Rank whole({});
  const auto fill_from = [&](const RankShape& shape) {
    plan(std::array{Rank(shape).span(request)}, whole.span(request));
  };
  EXPECT_TRUE(mismatched([&] { fill_from({.planes = {{.heads = heads(0, 1, 2)}}}); }, {"head 1"}));
  EXPECT_TRUE(mismatched([&] { fill_from({.token_shard = {.size = 2, .run = 4}}); }, {"token 4"}));
  EXPECT_TRUE(refused([&] { plan({}, whole.span(request)); }, {"no sources"}));
}

TEST(Validation, PlanesHaveNamesAndTablesOfTheirOwn) {
  const Arguments arguments;
  Plane other = arguments.plane;
  EXPECT_TRUE(refused([] { const Cache cache(std::vector<Plane>{}); }, {"planes is 0"}));
  EXPECT_TRUE(refused([&] { const Cache cache({arguments.plane, other}); }, {"named 'key'"}));
  other.name = "value";
  other.group = "sliding";
  const Cache cache({arguments.plane, other});
  const std::map<std::string, BlockTable> tables = {{"default", arguments.blocks}};
  EXPECT_TRUE(refused([&] { static_cast<void>(cache.span(arguments.blocks, range(0, 4))); },
                      {"'default'", "'sliding'"}));
  EXPECT_TRUE(refused([&] { static_cast<void>(cache.span(tables, range(0, 4))); },
                      {"'value'", "'sliding'"}));
}

TEST(Validation, HeadsMustDivideAmongRanks) {
  EXPECT_TRUE(refused([] { Heads::shard(6, 4, 0); }, {"6 heads", "4 ranks"}));
  EXPECT_TRUE(refused([] { Heads::shard(8, 4, 4); }, {"rank is 4"}));
  EXPECT_TRUE(refused([] { Heads::shard(8, 0, 0); }, {"ranks is 0"}));
}

TEST(Validation, EntriesOutsideTheMovedTokensAreIgnored) {
  Arguments arguments;
  arguments.blocks = {-1, 5, 1000};
  arguments.tokens = range(4, 8);
  EXPECT_EQ(arguments.span().bytes(), 2U * 4 * 2 * 512);
  arguments.tokens = range(0, 8);
  arguments.plane.window = 3;
  EXPECT_EQ(arguments.span().bytes(), 2U * 3 * 2 * 512);
}

TEST(Validation, ASpanKeepsItsArraysAlive) {
  Arguments arguments;
  const std::weak_ptr<const void> owner = arguments.array().owner = std::make_shared<int>();
  std::optional<Span> span = arguments.span();
  arguments.array().owner.reset();
  EXPECT_FALSE(owner.expired());
  span.reset();
  EXPECT_TRUE(owner.expired());
}

}  // namespace
}  // namespace kvferry::test
