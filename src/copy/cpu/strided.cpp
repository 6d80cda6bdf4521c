#include "copy/cpu/strided.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvferry::detail::cpu {
namespace {

constexpr std::size_t kLineBytes = 64;
// The hardware prefetcher stops at each gap and page boundary, so prefetch this far ahead.
constexpr std::size_t kPrefetchBytes = 2048;

/// `Bytes` is the run length if that is known at compile time, and otherwise 0.
template <std::size_t Bytes>
void copy_each(const StridedRuns& runs) {
  for (std::int64_t i = 0; std::cmp_less(i, runs.count); ++i) {
    std::memcpy(runs.to + i * runs.to_stride, runs.from + i * runs.from_stride,
                Bytes == 0 ? runs.bytes : Bytes);
  }
}

#ifdef __x86_64__

// A streaming store pays only where it fills whole cache lines.
bool can_stream(const StridedRuns& runs) {
  const auto bits = reinterpret_cast<std::uintptr_t>(runs.to) | runs.bytes |
                    (runs.count > 1 ? static_cast<std::uintptr_t>(runs.to_stride) : 0);
  const bool dense = runs.count == 1 || std::cmp_equal(runs.to_stride, runs.bytes);
  return bits % kLineBytes == 0 ||
         (bits % sizeof(__m128i) == 0 && dense && runs.bytes * runs.count >= 16 * kLineBytes);
}

// Every x86-64 processor has SSE2, and wider vectors gain nothing in a memory-bound loop.
void stream_each(const StridedRuns& runs) {
  const std::size_t runs_ahead = std::min(kPrefetchBytes / runs.bytes, runs.count);
  const auto start_of = [&](std::size_t run) {
    const bool in_this_call = run < runs.count;
    return (in_this_call ? reinterpret_cast<std::uintptr_t>(runs.from) : runs.next) +
           (in_this_call ? run : run - runs.count) * static_cast<std::uintptr_t>(runs.from_stride);
  };
  for (std::int64_t i = 0; std::cmp_less(i, runs.count); ++i) {
    const std::byte* from = runs.from + i * runs.from_stride;
    std::byte* to = runs.to + i * runs.to_stride;
    const auto move = [&](std::size_t at) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    };
    // Prefetch within the current run up to offset `switch_at`, and from there in a later run.
    const std::size_t switch_at = runs_ahead > 0 ? 0 : runs.bytes - kPrefetchBytes;
    const std::uintptr_t in_this_run = reinterpret_cast<std::uintptr_t>(from) + kPrefetchBytes;
    const std::uintptr_t in_later_run =
        start_of(static_cast<std::size_t>(i) + std::max<std::size_t>(runs_ahead, 1)) - switch_at;
    std::size_t at = 0;
    for (; at + kLineBytes <= runs.bytes; at += kLineBytes) {
      __builtin_prefetch(
          reinterpret_cast<const void*>((at < switch_at ? in_this_run : in_later_run) + at));
      move(at);
      move(at + 16);
      move(at + 32);
      move(at + 48);
    }
    for (; at < runs.bytes; at += sizeof(__m128i)) move(at);
  }
}

#endif

}  // namespace

void copy_strided(StridedRuns runs, [[maybe_unused]] bool bypass_cache) {
  const auto bytes = static_cast<std::int64_t>(runs.bytes);
  if (runs.to_stride == bytes && runs.from_stride == bytes) {
    runs.bytes *= runs.count;
    runs.count = 1;
  }
#ifdef __x86_64__
  if (bypass_cache && can_stream(runs)) {
    stream_each(runs);
    return;
  }
#endif
  switch (runs.bytes) {
    case 1:
      copy_each<1>(runs);
      break;
    case 2:
      copy_each<2>(runs);
      break;
    case 4:
      copy_each<4>(runs);
      break;
    case 8:
      copy_each<8>(runs);
      break;
    case 16:
      copy_each<16>(runs);
      break;
    default:
      copy_each<0>(runs);
  }
}

void publish_stores() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace kvferry::detail::cpu
