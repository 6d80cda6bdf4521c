// The gather kernel: copies the missing rows of all requests from the host. Each block sorts its
// share of them by address, and each of its warps takes one row at a time. Address translation
// bounds the speed, and costs least when one SM reads neighbouring rows at about the same time.
#pragma once

#include "sparse/cuda/block.cuh"
#include "sparse/cuda/miss_list.cuh"

namespace kvferry::detail::sparse {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

struct GatherShared {
  CopyTarget target;
  MissList misses;
};

/// Copies one row with one warp. `Contiguous` rows need far less code.
template <typename Word, bool Contiguous>
__device__ __forceinline__ void fetch_row(const Piece& piece, AddressPair row) {
  constexpr std::uint32_t kLoads = 4;
  constexpr std::uint32_t kStep = kWarpSize * sizeof(Word);
  const std::uint32_t bytes = piece.row_bytes.value;
  // Align the loads to the bus's 128 B lines: a line that two loads share would be fetched twice.
  const std::uint32_t line_offset = Contiguous ? static_cast<std::uint32_t>(row.source % 128) : 0;
  for (std::uint32_t start = 0; start < line_offset + bytes; start += kLoads * kStep) {
    const std::uint32_t first = start + lane_id() * std::uint32_t{sizeof(Word)} - line_offset;
    Word words[kLoads] = {};
    std::uint64_t targets[kLoads] = {};
#pragma unroll
    for (std::uint32_t i = 0; i < kLoads; ++i) {
      // Offsets before the row wrap around, and are skipped too.
      const std::uint32_t offset = first + i * kStep;
      if (offset >= bytes) continue;
      const AddressPair delta = Contiguous ? AddressPair{.source = offset, .destination = offset}
                                           : PlanView::within_row(piece, offset);
      words[i] = __ldcg(reinterpret_cast<const Word*>(row.source + delta.source));
      targets[i] = row.destination + delta.destination;
    }
#pragma unroll
    for (std::uint32_t i = 0; i < kLoads; ++i) {
      if (first + i * kStep < bytes) __stcg(reinterpret_cast<Word*>(targets[i]), words[i]);
    }
  }
}

template <bool Contiguous>
__device__ __forceinline__ void fetch_rows(const CopyTarget& target, const Miss* misses,
                                           std::uint32_t count) {
  gpu::with_word(target.piece.word_bytes, [&]<typename Word>(Word) {
    for (std::uint32_t number = warp_id(); number < count; number += kGatherWarps)
      fetch_row<Word, Contiguous>(target.piece, target.locate(misses[number]));
  });
}

/// How many of a target's `blocks` take a share. A few misses are best all in flight at once. For
/// many, six blocks keep the bus busy, and more would compete for address translation. Several
/// targets need four each, or their narrow rows would wait for the bus's latency.
__device__ __forceinline__ std::uint32_t busy_blocks(const FetchCall& fetch, std::uint32_t blocks,
                                                     std::uint32_t misses) {
  constexpr std::uint32_t kFewMisses = 1024;
  if (misses <= kFewMisses) return blocks;
  return min(blocks, fetch.selection.target_count == 1 ? 6U : 4U);
}

/// The grid has `blocks` blocks for each target.
__device__ __forceinline__ void gather_misses(const FetchCall& fetch, std::uint32_t blocks,
                                              GatherShared& shared) {
  if (threadIdx.x < sizeof(CopyTarget) / 8) {
    reinterpret_cast<std::uint64_t*>(&shared.target)[threadIdx.x] =
        reinterpret_cast<const std::uint64_t*>(fetch.selection.targets +
                                               blockIdx.x / blocks)[threadIdx.x];
  }
  const std::uint32_t block = blockIdx.x % blocks;
  await_earlier_kernels();
  const std::uint32_t misses = shared.misses.sum_ranges(fetch);
  if (misses == 0) return;
  const std::uint32_t busy = busy_blocks(fetch, blocks, misses);
  if (block >= busy) return;
  const std::uint32_t stop = misses * (block + 1) / busy;
  for (std::uint32_t first = misses * block / busy; first < stop; first += MissList::kMaxLoaded) {
    const std::uint32_t count = min(stop - first, MissList::kMaxLoaded);
    const Miss* loaded = shared.misses.load(fetch, first, count);
    if (shared.target.piece.axes == 0) {
      fetch_rows<true>(shared.target, loaded, count);
    } else {
      fetch_rows<false>(shared.target, loaded, count);
    }
  }
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::sparse
