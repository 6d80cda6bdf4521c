// Election and plans, for caches too large to fill: their memory is reserved and left untouched.
#include "kvferry/plan.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <set>

#include "kvferry/copy.hpp"
#include "layout/plan.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

using detail::Access;

constexpr std::int64_t kMiB = 1U << 20U;
constexpr std::int64_t kGiB = 1U << 30U;

/// A dense byte array whose pages are allocated only when touched.
Array sparse_array(std::vector<std::int64_t> shape) {
  const auto bytes =
      static_cast<std::size_t>(std::reduce(shape.begin(), shape.end(), 1L, std::multiplies{}));
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {.data = data,
          .dtype = {.name = "uint8", .bytes = 1},
          .shape = std::move(shape),
          .owner = std::shared_ptr<void>(data, [bytes](void* start) { munmap(start, bytes); })};
}

std::vector<std::int64_t> shuffled(std::int64_t count, std::uint64_t seed) {
  std::vector<std::int64_t> blocks(static_cast<std::size_t>(count));
  std::iota(blocks.begin(), blocks.end(), 0);
  Random(seed).shuffle(blocks);
  return blocks;
}

/// A request of MiniMax M3 in bf16, on one tensor-parallel rank.
Span minimax(std::int64_t size, std::int64_t rank, std::int64_t tokens = 8192, int layers = 60) {
  const Heads share = Heads::shard(4, size, rank);
  const std::int64_t blocks = tokens / 128;
  std::vector<Plane> planes = {{.name = "k", .heads = share},
                               {.name = "v", .heads = share},
                               {.name = "index", .axes = "block token dim", .replicated = true}};
  for (int layer = 0; layer < layers; ++layer) {
    planes[0].layers[layer] = sparse_array({blocks, 128, share.stop - share.start, 256});
    planes[1].layers[layer] = sparse_array({blocks, 128, share.stop - share.start, 256});
    if (layer >= 3) planes[2].layers[layer] = sparse_array({blocks, 128, 256});
  }
  return Cache(planes).span(shuffled(blocks, static_cast<std::uint64_t>(size + rank)),
                            range(0, tokens));
}

detail::Plan plan_of(std::span<const Span> sources, const Span& destination) {
  const std::vector<detail::SpanPtr> from = Access::data(sources);
  const detail::SpanData& to = *Access::data(destination);
  return detail::Plan::copy(from, detail::elect(from, to), to);
}

TEST(Plan, MiniMaxTakesUnder16KiB) {
  const PlanSummary fan_out = plan(std::array{minimax(1, 0)}, minimax(2, 1));
  EXPECT_EQ(fan_out.bytes, (480 + 114) * kMiB);
  EXPECT_LT(fan_out.plan_bytes, 16384U);
  EXPECT_LT(plan(std::array{minimax(2, 0), minimax(2, 1)}, minimax(1, 0)).plan_bytes, 16384U);
}

TEST(Plan, SizeGrowsWithLayersPlusBlocks) {
  const auto size = [](std::int64_t tokens, int layers) {
    return plan(std::array{minimax(1, 0, tokens, layers)}, minimax(2, 0, tokens, layers))
        .plan_bytes;
  };
  EXPECT_EQ(size(10240, 60) - size(1024, 60), size(10240, 6) - size(1024, 6));
  EXPECT_LE(size(10240, 60) - size(1024, 60), 72U * 16);
}

TEST(Plan, ShortShardRunsIntoLongOnesGiveASmallPlan) {
  constexpr std::int64_t kTokens = 32768;
  const auto rank = [](TokenShard shard) {
    const std::int64_t blocks = kTokens / shard.size / 64;
    Plane plane{.name = "latent", .axes = "block token dim", .replicated = true};
    for (int layer = 0; layer < 61; ++layer) plane.layers[layer] = sparse_array({blocks, 64, 656});
    return Cache({plane}, {.token_shard = shard}).span(shuffled(blocks, 1), range(0, kTokens));
  };
  std::vector<Span> sources;
  sources.reserve(4);
  for (int i = 0; i < 4; ++i) sources.push_back(rank({.rank = i, .size = 4, .run = 1}));
  const Span destination = rank({.rank = 1, .size = 2, .run = 4096});
  const PlanSummary summary = plan(sources, destination);
  EXPECT_EQ(summary.bytes, destination.bytes());
  EXPECT_LT(summary.plan_bytes, 16384U);
}

TEST(Plan, AReplicatedPlaneIsSentOnceAndSpread) {
  const PlanSummary summary = plan(std::array{minimax(2, 0), minimax(2, 1)}, minimax(1, 0));
  EXPECT_EQ(summary.bytes, (2 * 480 + 114) * kMiB);
  const std::vector<std::uint64_t> expected = {(480 + 58) * kMiB, (480 + 56) * kMiB};
  EXPECT_EQ(summary.source_bytes, expected);
}

TEST(Plan, ReplicatedCellsEvenOutUnequalShares) {
  const auto rank = [](Heads share) {
    const std::vector<int> layers = {0, 1, 2, 3};
    return Rank({.planes = {{.name = "index", .layers = layers, .replicated = true},
                            {.layers = layers, .heads = share}}});
  };
  const Request request{.tokens = range(0, 64)};
  const Rank small = rank(heads(0, 1, 4));
  const Rank large = rank(heads(1, 4, 4));
  const Rank whole = rank(heads(0, 4, 4));
  const PlanSummary summary =
      plan(std::array{small.span(request), large.span(request)}, whole.span(request));
  EXPECT_EQ(summary.bytes, whole.span(request).bytes());
  EXPECT_EQ(summary.source_bytes, std::vector<std::uint64_t>(2, summary.bytes / 2));
}

TEST(Plan, DuplicatedHeadsAreTakenOnceAndFromAllHolders) {
  std::vector<Span> sources;
  sources.reserve(8);
  for (int rank = 0; rank < 8; ++rank) sources.push_back(minimax(8, rank, 256, 12));
  const Span destination = minimax(1, 0, 256, 12);
  const PlanSummary summary = plan(sources, destination);
  EXPECT_EQ(summary.bytes, destination.bytes());
  const auto [least, most] = std::ranges::minmax(summary.source_bytes);
  EXPECT_LE(most - least, 2U * 256 * 256);
}

TEST(Plan, SummaryPrintsEachBoxAndItsSource) {
  const Request request{.tokens = range(0, 16)};
  const Rank even({.token_shard = {.rank = 0, .size = 2, .run = 4}});
  const Rank odd({.token_shard = {.rank = 1, .size = 2, .run = 4}});
  const Rank whole({});
  EXPECT_EQ(plan(std::array{even.span(request), odd.span(request)}, whole.span(request)).text,
            "source 0: k, layers 0-1, heads 0-1, tokens 0-11 (4 of every 8)\n"
            "source 1: k, layers 0-1, heads 0-1, tokens 4-15 (4 of every 8)\n");
}

// The property tests are only as good as the layouts that they are given.
TEST(Plan, RandomLayoutsReachEveryWordSizeAndNumberOfAxes) {
  std::set<std::uint32_t> words;
  std::set<std::uint32_t> axes;
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    const Scenario scenario = random_scenario(seed, Device::cpu(), Device::cpu());
    const detail::Plan plan = plan_of(scenario.sources, scenario.target);
    std::uint64_t bytes = 0;
    for (std::uint32_t i = 0; i < plan.view().pieces; ++i) {
      const detail::Piece piece = plan.view().piece(i);
      words.insert(piece.word_bytes);
      axes.insert(piece.axes);
      bytes += piece.bytes;
    }
    ASSERT_EQ(bytes, scenario.destination.cell_bytes()) << "seed " << seed;
  }
  EXPECT_EQ(words, (std::set<std::uint32_t>{1, 2, 4, 8, 16}));
  EXPECT_EQ(axes, (std::set<std::uint32_t>{0, 1, 2, 3, 4, 5}));
}

// The CPU ignores word sizes, but a kernel faults on a word that is not aligned.
TEST(Plan, EveryWordIsAlignedAndContiguous) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    const Scenario scenario = random_scenario(seed, Device::cpu(), Device::cpu());
    const detail::Plan plan = plan_of(scenario.sources, scenario.target);
    const detail::PlanView view = plan.view();
    std::uint64_t stray_bits = 0;
    for (std::uint32_t i = 0; i < view.pieces; ++i) {
      const detail::Piece& piece = view.piece(i);
      const std::uint32_t last = piece.word_bytes - 1;
      for (std::uint32_t byte = 0; byte < piece.bytes; byte += piece.word_bytes) {
        const std::uint32_t offset = byte % piece.row_bytes.value;
        const auto row = view.locate(piece, byte / piece.row_bytes.value);
        const auto start = detail::PlanView::within_row(piece, offset);
        const auto end = detail::PlanView::within_row(piece, offset + last);
        stray_bits |= ((row.source + start.source) | (row.destination + start.destination)) & last;
        stray_bits |=
            ((end.source - start.source) ^ last) | ((end.destination - start.destination) ^ last);
      }
    }
    ASSERT_EQ(stray_bits, 0U) << "seed " << seed;
  }
}

TEST(Plan, OffsetsPast4GiB) {
  const auto cache = [](const Array& array) {
    return Cache(
        {{.name = "k", .layers = {{0, array}}, .axes = "block token dim", .replicated = true}});
  };
  const Array from = sparse_array({6144, 256, 4096});
  const Array to = sparse_array({6144, 256, 4096});
  const auto block = [](const Array& array, std::int64_t id) {
    return static_cast<char*>(array.data) + id * kMiB;
  };
  std::memset(block(from, 6143), 'a', kMiB);
  std::memset(block(from, 1), 'b', kMiB);
  const std::array<std::int64_t, 2> read = {6143, 1};
  const std::array<std::int64_t, 2> written = {2, 4099};
  copy(cache(from).span(read, range(0, 512)), cache(to).span(written, range(0, 512)));
  EXPECT_EQ(std::memcmp(block(to, 2), block(from, 6143), kMiB), 0);
  EXPECT_EQ(std::memcmp(block(to, 4099), block(from, 1), kMiB), 0);
  EXPECT_EQ(*block(to, 3), 0) << "block 4099 wrapped around at 32 bits";
}

TEST(Plan, LayersLargerThan2GiBAreCutIntoPieces) {
  constexpr std::int64_t kBlocks = 40;
  constexpr std::int64_t kRows = 100;
  constexpr std::int64_t kRowBytes = kMiB + 16;
  std::array<Plane, 2> planes;
  std::vector<Span> spans;
  const std::array tables = {shuffled(kBlocks, 1), shuffled(kBlocks, 2)};
  for (Plane& plane : planes) {
    plane = {.name = "k", .axes = "block token dim", .replicated = true};
    for (const int layer : {0, 1}) plane.layers[layer] = sparse_array({kBlocks, kRows, kRowBytes});
    spans.push_back(Cache({plane}).span(tables.at(spans.size()), range(0, kBlocks * kRows)));
  }
  const auto address = [&](std::size_t side, std::int64_t flat_row) {
    const std::int64_t row = flat_row % (kBlocks * kRows);
    const Array& array = planes.at(side).layers.at(static_cast<int>(flat_row / (kBlocks * kRows)));
    const std::int64_t block = tables.at(side)[static_cast<std::size_t>(row / kRows)];
    return reinterpret_cast<std::uintptr_t>(array.data) +
           static_cast<std::uintptr_t>((block * kRows + row % kRows) * kRowBytes);
  };

  const detail::Plan plan = plan_of(std::span(spans).first(1), spans[1]);
  ASSERT_EQ(plan.linear_bytes(), 2 * kBlocks * kRows * kRowBytes);
  const detail::PlanView view = plan.view();
  for (std::int64_t flat_row = 0; flat_row < 2 * kBlocks * kRows; ++flat_row) {
    const auto linear = static_cast<std::uint64_t>(flat_row * kRowBytes);
    const detail::Piece& piece = view.piece(view.find(linear));
    ASSERT_LT(piece.bytes, 2 * kGiB);
    const auto offset = static_cast<std::uint32_t>(linear - piece.linear_start);
    const detail::AddressPair row = view.locate(piece, piece.row_bytes.quotient(offset));
    ASSERT_EQ(row.source, address(0, flat_row)) << flat_row;
    ASSERT_EQ(row.destination, address(1, flat_row)) << flat_row;
  }
}

TEST(Divider, AgreesWithDivision) {
  constexpr std::int64_t kLargest = 2 * kGiB - 1;
  Random random(1);
  std::vector<std::int64_t> divisors(1000);
  std::iota(divisors.begin(), divisors.end(), 1);
  for (std::int64_t power = 2; power <= kGiB; power *= 2) {
    divisors.insert(divisors.end(), {power, power + 1, 2 * power - 1});
    for (int i = 0; i < 100; ++i) divisors.push_back(random.between(power, 2 * power - 1));
  }
  for (const std::int64_t divisor : divisors) {
    const detail::Divider divider = detail::Divider::by(divisor);
    const std::int64_t top = kLargest / divisor * divisor;
    for (const std::int64_t n :
         {0L, divisor - 1, divisor, top - 1, top, kLargest, random.between(0, kLargest)}) {
      auto remainder = static_cast<std::uint32_t>(n);
      ASSERT_EQ(divider.split(remainder), n / divisor) << n << " / " << divisor;
      ASSERT_EQ(remainder, n % divisor) << n << " % " << divisor;
    }
  }
}

}  // namespace
}  // namespace kvferry::test
