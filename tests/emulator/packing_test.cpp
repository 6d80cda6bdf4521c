// One warp of the packing kernels, on the CPU, against the CPU back end.
#include <gtest/gtest.h>

#include "copy/cpu/run_packed.hpp"
#include "copy/cpu/run_plan.hpp"
#include "copy/packed_chunk.hpp"
#include "store/client/pool_copy_plan.hpp"
#include "store/service/local_service.hpp"
#include "support/pages.hpp"
#include "support/scenario.hpp"

// Included only after the headers shared with the library, which must compile as they do there.
#include "copy/cuda/packed_copy.cuh"

namespace kvferry::test {
namespace {

using namespace detail;
using packing::Direction;

template <typename Thread>
void run_warp(const Thread& thread) {
  const std::span<const std::byte> anywhere(static_cast<const std::byte*>(nullptr), 1ULL << 56U);
  emulator::run({.threads = 32, .shared_bytes = sizeof(gpu::SharedTile), .readable = anywhere},
                [&] { thread(*reinterpret_cast<gpu::SharedTile*>(emulator::shared(0))); });
}

template <Direction kDirection>
void run_chunk(const Plan& plan, packing::TileRef first, std::uint32_t* spilled) {
  run_warp([&](gpu::SharedTile& tile) {
    for (packing::TileRef at = first; at.index < at.layout.tiles; ++at.index)
      gpu::move_chunk_tile<kDirection>(plan.view(), plan.whole(), at, spilled, tile);
  });
}

/// Runs the plan's packed steps on the warp, and the others on the CPU.
template <Direction kDirection>
std::vector<std::uint32_t> run_steps(const store::PoolCopyPlan& copy) {
  std::vector<std::uint32_t> spilled(copy.packing.counters());
  for (const PlanStep& step : copy.plan.steps()) {
    if (copy.packing.empty() || !copy.packing.pieces()[step.piece].is_packed()) {
      const std::uint64_t origin = copy.plan.view().piece(step.piece).linear_start;
      cpu::run_plan(copy.plan, {.start = origin + step.start, .stop = origin + step.stop}, nullptr);
      continue;
    }
    const packing::PackedPiece& piece = copy.packing.pieces()[step.piece];
    run_warp([&](gpu::SharedTile& tile) {
      for (std::uint32_t number = 0; number < piece.tiles_per_layer(); ++number) {
        gpu::move_page_tile<kDirection>(copy.plan.view(), piece, step.layer, number, spilled.data(),
                                        tile);
      }
    });
  }
  return copy.overflowed(spilled);
}

TEST(EmulatedPacking, ChunksThatOneBackEndPacksTheOtherUnpacks) {
  int packed_chunks = 0;
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    const Scenario scenario = random_bf16_scenario(seed, Device::cpu(), Device::cpu());
    const std::vector<SpanPtr> sources = Access::data(scenario.sources);
    const std::vector<Share> shares = elect(sources, *Access::data(scenario.target));
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (shares[i].bytes == 0) continue;
      const Plan gather = Plan::gather(*sources[i], shares[i].boxes);
      const Plan scatter =
          Plan::scatter(*sources[i], shares[i].boxes, *Access::data(scenario.target));
      const auto tiles = static_cast<std::uint32_t>(gather.chunk_count(packing::kTileBytes));
      const packing::Layout layout{.tiles = tiles, .spill_slots = tiles};
      const Buffer buffer({}, layout.bytes());
      const cpu::PackedChunk chunk{
          .chunk = gather.whole(), .buffer = buffer.data(), .layout = layout};
      std::uint32_t spilled = 0;
      if (++packed_chunks % 2 == 0) {
        run_chunk<Direction::pack>(gather, {.buffer = buffer.data(), .layout = layout}, &spilled);
        cpu::unpack_chunk(scatter, chunk, chunk.chunk);
      } else {
        cpu::pack_chunk(gather, chunk, chunk.chunk, spilled);
        run_chunk<Direction::unpack>(scatter, {.buffer = buffer.data(), .layout = layout}, nullptr);
      }
    }
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
  }
  EXPECT_GT(packed_chunks, 12);
}

TEST(EmulatedPacking, PagesOfAnyLayoutReachAnyOther) {
  constexpr std::int64_t kTokens = 32;
  std::uint64_t packed_bytes = 0;
  for (std::uint64_t seed = 0; seed < 16; ++seed) {
    const Scenario scenario = random_bf16_scenario(seed, Device::cpu(), Device::cpu(), kTokens);
    store::LocalService service(std::make_shared<store::StoreCore>(
        StoreOptions{.page_tokens = kTokens, .host_bytes = 32 << 20}));
    const PageKeys keys = keys_of(seed, 5);
    for (const SpanPtr& source : Access::data(scenario.sources)) {
      store::SpanSelection selection = store::selection_of(*source);
      for (const bool pack : {true, false}) {
        selection.pack = pack;
        const store::PoolGrant grant = service.begin_put(selection, keys);
        const auto copy = store::plan_pool_copy(store::OperationKind::put, *source, grant.extents,
                                                service.pool(), kTokens);
        service.finish(grant.ticket,
                       {.copied = true, .overflowed = run_steps<Direction::pack>(copy)});
      }
    }
    const SpanData& target = *Access::data(scenario.target);
    const store::SpanSelection wanted = store::selection_of(target);
    if (wanted.spec.planes.empty() || target.bytes == 0) continue;
    const Hit hit =
        service.lookup({&wanted.spec, 1}, keys_of(seed, target.tokens.stop / kTokens), 60, 60);
    const auto copy =
        store::plan_pool_copy(store::OperationKind::restore, target,
                              service.begin_restore(wanted, hit).extents, service.pool(), kTokens);
    run_steps<Direction::unpack>(copy);
    packed_bytes += copy.packing.bytes();
    ASSERT_EQ(scenario.destination.difference(), "") << "seed " << seed;
  }
  EXPECT_GT(packed_bytes, 0U);
}

}  // namespace
}  // namespace kvferry::test
