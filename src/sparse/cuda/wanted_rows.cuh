// A hash table in shared memory, of the rows that one request wants.
#pragma once

#include "sparse/cuda/block.cuh"

namespace kvferry::detail::sparse {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

constexpr std::uint32_t kNoPlace = 0xFFFF;

/// What is known about one of a request's indices.
struct alignas(8) Place {
  std::uint32_t row;
  std::uint16_t next;  ///< In the same bucket.
  std::uint16_t state;
};

/// Each bucket is a linked list of places, so an insertion is one atomic exchange. The places
/// follow this struct in memory. A barrier must separate clearing from inserting, and that from
/// finding.
template <std::uint32_t BucketBits>
struct WantedRows {
  alignas(16) std::uint32_t buckets[1U << BucketBits];

  __device__ __forceinline__ Place* places() { return reinterpret_cast<Place*>(this + 1); }

  template <std::uint32_t Threads>
  __device__ __forceinline__ void clear() {
    constexpr std::uint32_t kQuads = (1U << BucketBits) / 4;
#pragma unroll
    for (std::uint32_t first = 0; first < kQuads; first += Threads) {
      if (kQuads < Threads && threadIdx.x >= kQuads) return;
      reinterpret_cast<uint4*>(buckets)[first + threadIdx.x] =
          make_uint4(kNoPlace, kNoPlace, kNoPlace, kNoPlace);
    }
  }

  /// Makes `place` the first of its row's bucket, and returns the place that must follow it.
  __device__ __forceinline__ std::uint16_t link(std::uint32_t place, std::uint32_t row) {
    return static_cast<std::uint16_t>(atomicExch(&buckets[hash_of_row(row, BucketBits)], place));
  }

  /// One of the linked places that name `row`, and always the same one; or kNoPlace.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t find(std::uint32_t row) {
    std::uint32_t place = buckets[hash_of_row(row, BucketBits)];
#pragma unroll 1
    while (place != kNoPlace && places()[place].row != row) place = places()[place].next;
    return place;
  }
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::sparse
