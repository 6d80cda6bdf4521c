// Chunks that are packed for a lane, and tiles with chosen contents.
#include "copy/packing.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "copy/cpu/pack_tile.hpp"
#include "copy/executor.hpp"
#include "copy/packed_chunk.hpp"
#include "copy/packing_backoff.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"

namespace kvferry::test {
namespace {

namespace packing = detail::packing;
using Bf16s = std::vector<std::uint16_t>;

/// Moves chunks from one executor to another, which may be on different devices.
class PackedLane {
 public:
  /// With `pinned`, a GPU's chunks lie in pinned memory, as they do for TCP.
  PackedLane(Device from, Device to, bool pinned = false) : from_(from), to_(to), pinned_(pinned) {}

  /// Returns the bytes that a lane would carry. They are as many as the chunk's if it is not
  /// packed.
  std::vector<std::byte> gather(const detail::PlanPtr& plan, detail::Chunk chunk) {
    const detail::Buffer staged(memory_for(from_), chunk.size());
    const std::uint64_t packed_size = run({.kind = detail::Executor::JobKind::gather,
                                           .plan = plan,
                                           .chunk = chunk,
                                           .device = from_,
                                           .linear = staged.data(),
                                           .packed = packing::layout_to_send(*plan, chunk),
                                           .linear_memory = staged.memory().kind});
    std::vector<std::byte> wire(packed_size > 0 ? packed_size : chunk.size());
    detail::copy_and_wait(wire.data(), staged.data(), wire.size(), from_);
    return wire;
  }

  /// The buffer has no byte to spare, so a sanitizer notices a read past its end.
  void scatter(const detail::PlanPtr& plan, detail::Chunk chunk, std::span<const std::byte> wire) {
    const detail::Buffer staged(memory_for(to_), wire.size());
    detail::copy_and_wait(staged.data(), wire.data(), wire.size(), to_);
    run({.kind = detail::Executor::JobKind::scatter,
         .plan = plan,
         .chunk = chunk,
         .device = to_,
         .linear = staged.data(),
         .packed = packing::layout_received(chunk, wire.size()),
         .linear_memory = staged.memory().kind});
  }

 private:
  [[nodiscard]] detail::Memory memory_for(Device device) const {
    if (pinned_ && device.is_gpu()) return {.kind = detail::Memory::Kind::pinned};
    return detail::Memory::of(device);
  }

  std::uint64_t run(detail::Executor::JobSpec job) {
    executor_.start(std::move(job));
    std::vector<detail::Executor::Result> results;
    for (; results.empty(); executor_.collect(results)) std::this_thread::yield();
    EXPECT_TRUE(no_error(results[0].error));
    return results[0].packed_size;
  }

  Device from_, to_;
  bool pinned_;
  detail::ContextPool contexts_;
  detail::Doorbell doorbell_;
  detail::Executor executor_{contexts_, doorbell_, 1};
};

/// A cache whose linear order is a given list of values.
struct FlatCache {
  FlatCache(const Bf16s& values, Device device)
      : rank({.planes = {{.layers = {0},
                          .rows = 1,
                          .dims = {std::ssize(values)},
                          .heads = heads(0, 1, 1),
                          .placement = Placement{.strides = {0, 0, 0, 1}}}},
              .tokens = 1},
             device),
        span(detail::Access::data(rank.span({.tokens = range(0, 1)}))),
        boxes{{.layers = {0}, .heads = range(0, 1), .rows = {.count = 1}}} {
    detail::copy_and_wait(rank.memory().data(), values.data(), 2 * values.size(), device);
  }

  Rank rank;
  detail::SpanPtr span;
  std::vector<detail::Box> boxes;
};

Bf16s ordinary_tiles(std::size_t tiles) {
  Random random(tiles);
  Bf16s values(tiles * packing::kTileValues);
  for (std::uint16_t& value : values) {
    const auto exponent = static_cast<std::uint64_t>(random.between(112, 127));
    value = static_cast<std::uint16_t>((random.bits() & 0x807FU) | exponent << 7U);
  }
  return values;
}

class Packing : public OnEachDevice {
 protected:
  /// Packs on the CPU and unpacks on the device, and the reverse. `damage` may change the bytes in
  /// between; without it, the values must arrive. Returns their packed size.
  static std::size_t round_trip(const Bf16s& values,
                                const std::function<void(std::span<std::byte>)>& damage = {},
                                bool pinned = false) {
    std::vector<std::size_t> sizes;
    for (const auto& [from, to] : {std::pair(device(), Device::cpu()), {Device::cpu(), device()}}) {
      const FlatCache source(values, from);
      const FlatCache target(Bf16s(values.size(), 0xABCD), to);
      const auto gather =
          std::make_shared<detail::Plan>(detail::Plan::gather(*source.span, source.boxes));
      const auto scatter = std::make_shared<detail::Plan>(
          detail::Plan::scatter(*source.span, source.boxes, *target.span));
      PackedLane lane(from, to, pinned);
      std::vector<std::byte> wire = lane.gather(gather, gather->whole());
      if (damage) damage(wire);
      lane.scatter(scatter, gather->whole(), wire);
      sizes.push_back(wire.size());
      Bf16s arrived(values.size());
      detail::copy_and_wait(arrived.data(), target.rank.memory().data(), 2 * values.size(), to);
      EXPECT_EQ(arrived == values, !damage);
    }
    EXPECT_EQ(sizes[0], sizes[1]);
    return sizes[0];
  }

  static constexpr std::size_t kPackedTile = 3136;
  static constexpr std::size_t kSpill = 1024;
};

TEST_P(Packing, EveryBitPatternSurvivesAsAValueAsAnExceptionAndInASpilledTile) {
  Bf16s in_order(1 << 16);
  std::iota(in_order.begin(), in_order.end(), 0);
  EXPECT_EQ(round_trip(in_order), 32 * kPackedTile);

  // Beside a NaN, all but the 16 highest exponents are exceptions.
  Bf16s among_nans((in_order.size() / 15 + 1) * packing::kTileValues, 0x7FC1);
  for (std::size_t i = 0; i < in_order.size(); ++i)
    among_nans[i / 15 * packing::kTileValues + i * 131 % packing::kTileValues] = in_order[i];
  EXPECT_EQ(round_trip(among_nans), among_nans.size() / packing::kTileValues * kPackedTile);

  Random(1).shuffle(in_order);
  Bf16s half_wild = ordinary_tiles(32);
  half_wild.insert(half_wild.end(), in_order.begin(), in_order.end());
  EXPECT_EQ(round_trip(half_wild), 64 * kPackedTile + 32 * kSpill);
  EXPECT_EQ(round_trip(in_order), 2 * in_order.size());
}

TEST_P(Packing, ATileSpillsFromItsSixteenthException) {
  for (const std::size_t stride : {1U, 8U, 97U}) {
    for (const std::size_t exceptions : {15U, 16U}) {
      Bf16s values = ordinary_tiles(3);
      for (std::size_t i = 0; i < exceptions; ++i)
        values.at(4095 - i * stride) = i % 2 == 1 ? 0x8000 : 1;
      EXPECT_EQ(round_trip(values), 3 * kPackedTile + (exceptions == 16 ? kSpill : 0));
    }
  }
}

// On a GPU such a chunk is scattered through a bounce slot.
TEST_P(Packing, ALargeChunkInPinnedMemoryKeepsAnyNumberOfSpills) {
  constexpr std::size_t kTiles = 128;
  for (const std::size_t spills : {0U, 9U, 10U, 100U, 128U}) {
    Bf16s values = ordinary_tiles(kTiles);
    Random random(spills);
    std::generate_n(values.begin(), spills * packing::kTileValues,
                    [&] { return static_cast<std::uint16_t>(random.bits()); });
    EXPECT_EQ(round_trip(values, {}, true),
              spills == kTiles ? 2 * values.size() : kTiles * kPackedTile + spills * kSpill);
  }
}

TEST_P(Packing, ZerosPackAndSoDoesAShortLastTile) {
  EXPECT_EQ(round_trip(Bf16s(4096, 0)), 2 * kPackedTile);
  Bf16s values = ordinary_tiles(9);
  values.resize(values.size() - 1001);
  EXPECT_EQ(round_trip(values), 9 * kPackedTile + kSpill);
}

TEST_P(Packing, DamagedHeadersAreNoticedAndLeadToNoAccessOutsideTheBuffer) {
  const packing::Layout layout{.tiles = 40};
  for (const std::uint64_t spilled : {0U, 0xFFFF0000U}) {
    round_trip(ordinary_tiles(layout.tiles), [&](std::span<std::byte> wire) {
      EXPECT_TRUE(detail::cpu::has_valid_headers(wire.data(), layout));
      Random random(spilled);
      for (std::size_t at = layout.header_at(0); at < wire.size(); at += 8) {
        const std::uint64_t bits = (random.bits() >> random.below(64)) | spilled;
        std::ranges::copy(std::as_bytes(std::span(&bits, 1)), &wire[at]);
      }
      EXPECT_FALSE(detail::cpu::has_valid_headers(wire.data(), layout));
    });
  }
}

TEST_P(Packing, ChunksOfAnyLayoutReachAnyOther) {
  std::uint64_t saved = 0;
  for (std::uint64_t seed = 0; seed < rounds(60); ++seed) {
    const Device from = seed % 3 == 0 ? Device::cpu() : device();
    const Device to = seed % 3 == 1 ? Device::cpu() : device();
    const Scenario scenario = random_bf16_scenario(seed, from, to);
    const std::vector<detail::SpanPtr> sources = detail::Access::data(scenario.sources);
    const detail::SpanData& target = *detail::Access::data(scenario.target);
    const std::vector<detail::Share> shares = detail::elect(sources, target);
    PackedLane lane(from, to);
    for (std::size_t i = 0; i < sources.size(); ++i) {
      const auto gather =
          std::make_shared<detail::Plan>(detail::Plan::gather(*sources[i], shares[i].boxes));
      const auto scatter = std::make_shared<detail::Plan>(
          detail::Plan::scatter(*sources[i], shares[i].boxes, target));
      const std::uint64_t chunk_bytes = 8192U << seed % 5;
      for (std::uint64_t index = 0; index < gather->chunk_count(chunk_bytes); ++index) {
        const detail::Chunk chunk = gather->chunk(index, chunk_bytes);
        const std::vector<std::byte> wire = lane.gather(gather, chunk);
        saved += chunk.size() - wire.size();
        lane.scatter(scatter, chunk, wire);
      }
    }
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
  }
  EXPECT_GT(saved, 0U);
}

INSTANTIATE_TEST_SUITE_P(On, Packing, each_device(), device_name);

TEST(PackingBackoff, DataThatNeverFitsIsRarelyTriedAndOneSuccessEndsThat) {
  packing::Backoff backoff;
  int attempts = 0;
  for (int copy = 0; copy < 1000; ++copy) {
    if (!backoff.should_try()) continue;
    ++attempts;
    backoff.record(false);
  }
  EXPECT_EQ(attempts, 8);
  backoff.record(true);
  backoff.record(false);
  EXPECT_TRUE(backoff.should_try());
}

}  // namespace
}  // namespace kvferry::test
