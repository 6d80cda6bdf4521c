#include "topk/cpu/loops.hpp"

#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvferry::detail::topk {
namespace {

std::uint32_t filter(HostRow row, std::uint32_t start, std::uint32_t stop, std::uint32_t min_key,
                     KeyedIndices to) {
  std::uint32_t kept = 0;
  for (std::uint32_t index = start; index < stop; ++index) {
    const std::uint32_t key = row.key(index);
    if (key < min_key) continue;
    to.keys[kept] = key;
    to.indices[kept++] = index;
  }
  return kept;
}

std::uint32_t move_kept(KeyedIndices from, std::uint32_t count, std::uint32_t min_key,
                        KeyedIndices to) {
  std::uint32_t kept = 0;
  for (std::uint32_t i = 0; i < count; ++i) {
    const std::uint32_t key = from.keys[i];
    to.keys[kept] = key;
    to.indices[kept] = from.indices[i];
    kept += key >= min_key ? 1 : 0;
  }
  return kept;
}

std::uint32_t keep(KeyedIndices all, std::uint32_t count, std::uint32_t min_key) {
  return move_kept(all, count, min_key, all);
}

[[gnu::always_inline]] inline std::uint32_t count_at_least(std::span<const std::uint32_t> keys,
                                                           std::uint32_t min_key) {
  std::uint32_t count = 0;
  for (const std::uint32_t key : keys) count += key >= min_key ? 1 : 0;
  return count;
}

#ifdef __x86_64__

// NOLINTBEGIN(portability-simd-intrinsics): chosen at run time, beside portable loops.

/// For each 8-bit mask, the indices of its set bits, packed one to a byte.
constexpr auto kSetLanes = [] {
  std::array<std::uint64_t, 256> table{};
  for (std::uint32_t mask = 0; mask < table.size(); ++mask) {
    for (std::uint32_t lane = 8; lane-- > 0;) {
      if ((mask >> lane & 1U) != 0) table.at(mask) = table.at(mask) << 8U | lane;
    }
  }
  return table;
}();

[[gnu::target("avx2")]] __m256i broadcast(std::uint32_t value) {
  return _mm256_set1_epi32(static_cast<int>(value));
}

[[gnu::target("avx2")]] __m256i load(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

/// Those of 8 keys that are at least `min_key`, compacted into the low lanes.
struct PassingLanes {
  [[gnu::target("avx2,popcnt")]] static PassingLanes of(__m256i keys, __m256i min_key) {
    const __m256i passing = _mm256_cmpeq_epi32(_mm256_max_epu32(keys, min_key), keys);
    const auto mask = static_cast<std::uint8_t>(_mm256_movemask_ps(_mm256_castsi256_ps(passing)));
    const __m256i lanes =
        _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(static_cast<long long>(kSetLanes[mask])));
    return {.lanes = lanes,
            .keys = _mm256_permutevar8x32_epi32(keys, lanes),
            .count = static_cast<std::uint32_t>(__builtin_popcount(mask))};
  }

  /// Stores the passing keys and their `indices`, and returns how many passed.
  [[nodiscard, gnu::target("avx2")]] std::uint32_t write(__m256i indices, KeyedIndices to) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to.keys), keys);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to.indices), indices);
    return count;
  }

  __m256i lanes;
  __m256i keys;
  std::uint32_t count;
};

template <bool Is16Bit>
[[gnu::target("avx2")]] __m256i load_keys(const std::byte* from, __m256i infinity) {
  const __m256i bits =
      Is16Bit
          ? _mm256_slli_epi32(
                _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))), 16)
          : load(from);
  const __m256i size = _mm256_andnot_si256(broadcast(kSignBit), bits);
  return _mm256_andnot_si256(_mm256_cmpgt_epi32(size, infinity),
                             _mm256_xor_si256(_mm256_sign_epi32(size, bits), broadcast(kSignBit)));
}

template <bool Is16Bit>
[[gnu::target("avx2,popcnt")]] std::uint32_t avx2_filter(HostRow row, std::uint32_t start,
                                                         std::uint32_t stop, std::uint32_t min_key,
                                                         KeyedIndices to) {
  constexpr std::size_t kBytes = Is16Bit ? 2 : 4;
  constexpr std::size_t kPrefetchBytes = 4096;
  const __m256i infinity = broadcast(infinity_of(row.type));
  const __m256i threshold = broadcast(min_key);
  std::uint32_t kept = 0;
  for (; start + 32 <= stop; start += 32) {
    const std::byte* from = row.data + kBytes * start;
    const std::uintptr_t later = reinterpret_cast<std::uintptr_t>(from) + kPrefetchBytes;
    __builtin_prefetch(reinterpret_cast<const void*>(later));
    __builtin_prefetch(reinterpret_cast<const void*>(later + 16 * kBytes));
    // Issue all loads first: a processor may delay a load until earlier stores' addresses are
    // known.
    const std::array parts{
        PassingLanes::of(load_keys<Is16Bit>(from, infinity), threshold),
        PassingLanes::of(load_keys<Is16Bit>(from + 8 * kBytes, infinity), threshold),
        PassingLanes::of(load_keys<Is16Bit>(from + 16 * kBytes, infinity), threshold),
        PassingLanes::of(load_keys<Is16Bit>(from + 24 * kBytes, infinity), threshold)};
    __m256i first = broadcast(start);
    for (const PassingLanes& part : parts) {
      kept += part.write(_mm256_add_epi32(part.lanes, first), to + kept);
      first = _mm256_add_epi32(first, broadcast(8));
    }
  }
  return kept + filter(row, start, stop, min_key, to + kept);
}

[[gnu::target("avx2,popcnt")]] std::uint32_t avx2_keep(KeyedIndices all, std::uint32_t count,
                                                       std::uint32_t min_key) {
  std::uint32_t kept = 0;
  std::uint32_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const PassingLanes part = PassingLanes::of(load(all.keys + i), broadcast(min_key));
    kept += part.write(_mm256_permutevar8x32_epi32(load(all.indices + i), part.lanes), all + kept);
  }
  return kept + move_kept(all + i, count - i, min_key, all + kept);
}

// NOLINTEND(portability-simd-intrinsics)

std::uint32_t avx2_filter_any(HostRow row, std::uint32_t start, std::uint32_t stop,
                              std::uint32_t min_key, KeyedIndices to) {
  const auto typed = row.type == ScoreType::float32 ? avx2_filter<false> : avx2_filter<true>;
  return typed(row, start, stop, min_key, to);
}

[[gnu::target("avx2")]] std::uint32_t avx2_count(std::span<const std::uint32_t> keys,
                                                 std::uint32_t min_key) {
  return count_at_least(keys, min_key);
}

#endif

}  // namespace

InnerLoops portable_loops() {
  return {.filter = filter, .keep = keep, .count_at_least = count_at_least};
}

InnerLoops best_loops() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return {.filter = avx2_filter_any, .keep = avx2_keep, .count_at_least = avx2_count};
  }
#endif
  return portable_loops();
}

}  // namespace kvferry::detail::topk
