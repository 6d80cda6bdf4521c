// Where a kernel writes one row's winners.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "topk/problem.hpp"

namespace kvferry::detail::topk {

struct ResultRow {
  const Problem* problem;
  std::uint32_t number;

  [[nodiscard]] __device__ __forceinline__ std::int32_t* data() const {
    return problem->out + number * problem->out_stride;
  }

  /// `Threads` threads write the winners `index_at(0)` to `index_at(count - 1)`, from place `first`
  /// on.
  template <std::uint32_t Threads, typename IndexAt>
  __device__ __forceinline__ void write(std::uint32_t first, std::uint32_t count,
                                        const IndexAt& index_at) const {
    std::int32_t* out = data() + first;
    // A loop of its own, which need not load the arguments that map an index.
    if (!problem->maps_indices) {
#pragma unroll 1
      for (std::uint32_t i = threadIdx.x % Threads; i < count; i += Threads)
        out[i] = static_cast<std::int32_t>(index_at(i));
      return;
    }
#pragma unroll 1
    for (std::uint32_t i = threadIdx.x % Threads; i < count; i += Threads)
      out[i] = problem->result(number, index_at(i));
  }
};

}  // namespace kvferry::detail::topk
