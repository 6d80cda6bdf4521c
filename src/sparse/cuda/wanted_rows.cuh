// A hash table in shared memory, of the rows that one request wants.
#pragma once

#include "sparse/cuda/block.cuh"

namespace kvferry::detail::sparse {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// What is known about one of a request's indices.
struct alignas(8) Place {
  std::uint32_t row;
  std::uint16_t next;  ///< In the same bucket.
  std::uint16_t state;
};

/// Each bucket is a linked list of places, so an insertion is one atomic exchange. The places
/// follow this struct in memory. A barrier must separate clearing from inserting, and that from
/// finding.
struct WantedRows {
  static constexpr std::uint32_t kNoPlace = 0xFFFF;
  static constexpr std::uint32_t kBucketBits = 13;

  alignas(16) std::uint32_t buckets[1U << kBucketBits];

  __device__ __forceinline__ Place* places() { return reinterpret_cast<Place*>(this + 1); }

  template <std::uint32_t Threads>
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (std::uint32_t first = 0; first < (1U << kBucketBits) / 4; first += Threads) {
      reinterpret_cast<uint4*>(buckets)[first + threadIdx.x] =
          make_uint4(kNoPlace, kNoPlace, kNoPlace, kNoPlace);
    }
  }

  /// Makes `place` the first of its row's bucket, and returns the place that must follow it.
  __device__ __forceinline__ std::uint16_t link(std::uint32_t place, std::uint32_t row) {
    return static_cast<std::uint16_t>(atomicExch(&buckets[hash_of_row(row, kBucketBits)], place));
  }

  /// One of the linked places that name `row`, and always the same one; or kNoPlace.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t find(std::uint32_t row) {
    std::uint32_t place = buckets[hash_of_row(row, kBucketBits)];
#pragma unroll 1
    while (place != kNoPlace && places()[place].row != row) place = places()[place].next;
    return place;
  }
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::sparse
