#include "topk/cpu/filter.hpp"

#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvferry::detail::topk {
namespace {

#ifdef __x86_64__

// NOLINTBEGIN(portability-simd-intrinsics): chosen at run time, beside a portable filter.

/// For each mask of 8 lanes, the numbers of those that are set, a byte each.
constexpr auto kSetLanes = [] {
  std::array<std::uint64_t, 256> table{};
  for (std::uint32_t mask = 0; mask < table.size(); ++mask) {
    for (std::uint32_t lane = 8; lane-- > 0;) {
      if ((mask >> lane & 1U) != 0) table.at(mask) = table.at(mask) << 8U | lane;
    }
  }
  return table;
}();

[[gnu::target("avx2")]] __m256i everywhere(std::uint32_t value) {
  return _mm256_set1_epi32(static_cast<int>(value));
}

template <bool Narrow>
[[gnu::target("avx2")]] __m256i load_bits(const std::byte* row, std::size_t index) {
  if (!Narrow) return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row + 4 * index));
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + 2 * index));
  return _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

// Keys are compared with their top bit flipped, since AVX2 compares only signed integers.
template <bool Narrow>
[[gnu::target("avx2,popcnt")]] std::uint32_t avx2_filter(HostRow row, std::uint32_t start,
                                                         std::uint32_t stop, std::uint32_t least,
                                                         std::uint32_t* keys,
                                                         std::uint32_t* indices) {
  const __m256i sign = everywhere(kSignBit);
  const __m256i infinity = everywhere(infinity_of(row.type));
  const __m256i threshold = everywhere(least ^ kSignBit);
  std::uint32_t count = 0;
  for (; start + 8 <= stop; start += 8) {
    const __m256i bits = load_bits<Narrow>(row.data, start);
    const __m256i size = _mm256_andnot_si256(sign, bits);
    const __m256i key =
        _mm256_blendv_epi8(_mm256_sign_epi32(size, bits), sign, _mm256_cmpgt_epi32(size, infinity));
    const auto below = _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpgt_epi32(threshold, key)));
    const auto mask = static_cast<std::uint8_t>(~below);
    const __m256i lanes =
        _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(static_cast<long long>(kSetLanes[mask])));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(keys + count),
                        _mm256_xor_si256(_mm256_permutevar8x32_epi32(key, lanes), sign));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(indices + count),
                        _mm256_add_epi32(lanes, everywhere(start)));
    count += static_cast<std::uint32_t>(__builtin_popcount(mask));
  }
  return count + portable_filter(row, start, stop, least, keys + count, indices + count);
}

// NOLINTEND(portability-simd-intrinsics)

std::uint32_t avx2_filter(HostRow row, std::uint32_t start, std::uint32_t stop, std::uint32_t least,
                          std::uint32_t* keys, std::uint32_t* indices) {
  const Filter filter = row.type == ScoreType::float32 ? avx2_filter<false> : avx2_filter<true>;
  return filter(row, start, stop, least, keys, indices);
}

#endif

}  // namespace

std::uint32_t portable_filter(HostRow row, std::uint32_t start, std::uint32_t stop,
                              std::uint32_t least, std::uint32_t* keys, std::uint32_t* indices) {
  std::uint32_t count = 0;
  for (std::uint32_t index = start; index < stop; ++index) {
    const std::uint32_t key = row.key(index);
    keys[count] = key;
    indices[count] = index;
    count += key >= least ? 1 : 0;
  }
  return count;
}

Filter best_filter() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") != 0) return avx2_filter;
#endif
  return portable_filter;
}

}  // namespace kvferry::detail::topk
