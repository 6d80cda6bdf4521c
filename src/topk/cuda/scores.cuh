// How the kernels read scores: four at a time, converted to floats.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "topk/problem.hpp"
#include "topk/route.hpp"

namespace kvferry::detail::topk {

// NOLINTBEGIN(*-avoid-c-arrays): std::array's members are not device functions.

/// A NaN in every format, and in both halves of a word. Pads the slots past a row's end.
constexpr std::uint32_t kNanPadding = 0x7FFF7FFFU;

/// Four consecutive scores.
struct Quad {
  float at[4];
};

/// A score format, like `HalfFormat`: how four scores are loaded and converted to floats.
struct Float32 {
  using Element = std::uint32_t;
  using Vector = uint4;

  static __device__ __forceinline__ Vector nan_padding() {
    return make_uint4(kNanPadding, kNanPadding, kNanPadding, kNanPadding);
  }
  static __device__ __forceinline__ Vector pack(uint4 elements) { return elements; }
  static __device__ __forceinline__ float to_float(std::uint32_t bits) {
    return __uint_as_float(bits);
  }
  static __device__ __forceinline__ Quad to_float(Vector bits) {
    return {{to_float(bits.x), to_float(bits.y), to_float(bits.z), to_float(bits.w)}};
  }
};

/// The format of bfloat16 or float16 scores.
template <ScoreType Type>
struct HalfFormat {
  using Element = std::uint16_t;
  using Vector = uint2;

  static __device__ __forceinline__ Vector nan_padding() {
    return make_uint2(kNanPadding, kNanPadding);
  }
  static __device__ __forceinline__ Vector pack(uint4 elements) {
    return make_uint2(__byte_perm(elements.x, elements.y, 0x5410),
                      __byte_perm(elements.z, elements.w, 0x5410));
  }
  /// Converts the low 16 bits.
  static __device__ __forceinline__ float to_float(std::uint32_t bits) {
    return Type == ScoreType::bfloat16 ? __uint_as_float(bits << 16U)
                                       : __half2float(__ushort_as_half(static_cast<Element>(bits)));
  }
  static __device__ __forceinline__ Quad to_float(Vector bits) {
    return {{to_float(bits.x), to_float(bits.x >> 16U), to_float(bits.y), to_float(bits.y >> 16U)}};
  }
};

/// A row in global memory. Nothing outside it is ever read.
template <typename Format>
struct Row {
  using Vector = Format::Vector;

  const Format::Element* data;
  std::uint32_t count;

  [[nodiscard]] __device__ __forceinline__ std::uint32_t element(std::uint32_t index) const {
    return index < count ? __ldg(data + index) : kNanPadding;
  }

  [[nodiscard]] __device__ __forceinline__ bool is_aligned() const {
    return reinterpret_cast<std::uintptr_t>(data) % sizeof(Vector) == 0;
  }

  // These give the four scores from `first` on, which must be a multiple of 4.

  [[nodiscard]] __device__ __forceinline__ Vector aligned_vector_at(std::uint32_t first) const {
    return __ldg(reinterpret_cast<const Vector*>(data + first));
  }
  [[nodiscard]] __device__ __forceinline__ Vector elements_at(std::uint32_t first) const {
    return Format::pack(
        {element(first), element(first + 1), element(first + 2), element(first + 3)});
  }
  [[nodiscard]] __device__ __forceinline__ Vector vector_at(std::uint32_t first) const {
    return is_aligned() && first + 4 <= count ? aligned_vector_at(first) : elements_at(first);
  }
};

// The items interface, on which selection runs: `count` scores in numbered slots. `for_each` calls
// `visit(quad, slot)` for this thread's items. Slots from `count` on may be visited, and hold NaN.
// `index(slot)` is an item's index in the row, which is the slot if `slots_are_indices()`.

/// Items that a block keeps in its registers.
template <std::uint32_t Threads, typename Format = Float32>
struct RegisterItems {
  static constexpr std::uint32_t kQuads = kScoresPerThread / 4;
  static constexpr std::uint32_t kCapacity = kScoresPerThread * Threads;

  Format::Vector vectors[kQuads];
  std::uint32_t count;
  const std::uint32_t* indices;  ///< Each slot's index in the row; null if that is the slot itself.

  /// Loads `total` items with `vector_at(slot)`.
  template <typename Load>
  __device__ __forceinline__ void fill(std::uint32_t total, const Load& vector_at) {
    count = total;
#pragma unroll
    for (std::uint32_t i = 0; i < kQuads; ++i) {
      vectors[i] = slot_of(i) < count ? vector_at(slot_of(i)) : Format::nan_padding();
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll
    for (std::uint32_t i = 0; i < kQuads; ++i) {
      if (slot_of(i) >= count) break;
      visit(Format::to_float(vectors[i]), slot_of(i));
    }
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t index(std::uint32_t slot) const {
    return slots_are_indices() ? slot : indices[slot];
  }
  [[nodiscard]] __device__ __forceinline__ bool slots_are_indices() const {
    return indices == nullptr;
  }

  /// The first slot of one of this thread's quads.
  static __device__ __forceinline__ std::uint32_t slot_of(std::uint32_t quad) {
    return 4 * (quad * Threads + threadIdx.x);
  }
};

/// Items that are read from global memory on every visit.
template <typename Format, std::uint32_t Threads>
struct StreamedRow : Row<Format> {
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for (std::uint32_t slot = 4 * threadIdx.x; slot < this->count; slot += 4 * Threads) {
      visit(Format::to_float(this->vector_at(slot)), slot);
    }
  }

  static __device__ __forceinline__ std::uint32_t index(std::uint32_t slot) { return slot; }
  static __device__ __forceinline__ bool slots_are_indices() { return true; }
};

template <std::uint32_t Threads, typename Format>
__device__ __forceinline__ RegisterItems<Threads> load_row(const Row<Format>& row) {
  // Issue all loads before using any, and the usual ones with no branch between them.
  RegisterItems<Threads, Format> raw;
  const std::uint32_t in_vectors = row.is_aligned() ? row.count & ~3U : 0;
  raw.fill(in_vectors, [&](std::uint32_t slot) { return row.aligned_vector_at(slot); });
  if (in_vectors != row.count) {
#pragma unroll
    for (std::uint32_t i = 0; i < RegisterItems<Threads>::kQuads; ++i) {
      const std::uint32_t slot = RegisterItems<Threads>::slot_of(i);
      if (slot >= in_vectors && slot < row.count) raw.vectors[i] = row.elements_at(slot);
    }
  }
  RegisterItems<Threads> loaded;
  loaded.count = row.count;
  loaded.indices = nullptr;
#pragma unroll
  for (std::uint32_t i = 0; i < RegisterItems<Threads>::kQuads; ++i) {
    const Quad quad = Format::to_float(raw.vectors[i]);
    loaded.vectors[i] = {__float_as_uint(quad.at[0]), __float_as_uint(quad.at[1]),
                         __float_as_uint(quad.at[2]), __float_as_uint(quad.at[3])};
  }
  return loaded;
}

// NOLINTEND(*-avoid-c-arrays)

}  // namespace kvferry::detail::topk
