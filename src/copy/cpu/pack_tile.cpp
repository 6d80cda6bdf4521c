#include "copy/cpu/pack_tile.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "copy/cpu/strided.hpp"

namespace kvferry::detail::cpu {
namespace {

using namespace packing;

constexpr std::size_t kQuarterWords = kQuarterBytes / sizeof(std::uint32_t);
// Exceptions are searched only in the groups of this many quads that have any.
constexpr std::size_t kGroupQuads = 32;

using Header = std::array<std::uint32_t, kHeaderWords>;
using Body = std::array<std::uint32_t, 3 * kQuarterWords>;

void store(std::byte* to, const void* from, std::size_t bytes, bool bypass_cache) {
  copy_strided({.to = to,
                .from = static_cast<const std::byte*>(from),
                .to_stride = 0,
                .from_stride = 0,
                .bytes = bytes,
                .count = 1,
                .next = reinterpret_cast<std::uintptr_t>(from)},
               bypass_cache);
}

/// Appends the exceptions of one group to the header, as far as they fit, and counts them all.
void list_exceptions(const PlainTile& tile, std::size_t group, std::uint32_t base, Header& header,
                     std::uint32_t& count) {
  for (std::size_t first = group; first < tile.words.size(); first += kQuarterWords) {
    for (std::size_t i = first; i < first + kGroupQuads; ++i) {
      if ((above_base(tile.words[i], base) & kFreeBits) == 0) continue;
      for (std::uint32_t half = 0; half < 2; ++half) {
        const std::uint32_t value = tile.words[i] >> (16 * half) & 0xFFFFU;
        if ((value & kExponent) >= base || ++count > kMaxExceptions) continue;
        header[count] = make_exception(static_cast<std::uint32_t>(2 * i) + half, value);
      }
    }
  }
}

// The compiler vectorises the loops of these two, for each instruction set that inlines them.

/// Returns false if the tile has too many exceptions.
[[gnu::always_inline]] inline bool encode(const PlainTile& __restrict tile, Body& __restrict body,
                                          Header& __restrict header) {
  std::uint32_t top_low = 0;
  std::uint32_t top_high = 0;
  for (const std::uint32_t word : tile.words) {
    top_low = std::max(top_low, word & kExponent);
    top_high = std::max(top_high, word & kExponent << 16U);
  }
  const std::uint32_t base = base_for(std::max(top_low, top_high >> 16U));
  std::uint32_t exceptions = 0;
  for (std::size_t group = 0; group < kQuarterWords; group += kGroupQuads) {
    std::uint32_t any_bits = 0;
    for (std::size_t i = group; i < group + kGroupQuads; ++i) {
      const auto word = [&](std::size_t quarter) {
        return above_base(tile.words[i + quarter * kQuarterWords], base);
      };
      Quad quad{.a = word(0), .b = word(1), .c = word(2), .d = word(3)};
      any_bits |= quad.a | quad.b | quad.c | quad.d;
      pack(quad);
      body[i] = quad.a;
      body[i + kQuarterWords] = quad.b;
      body[i + 2 * kQuarterWords] = quad.c;
    }
    if ((any_bits & kFreeBits) != 0) list_exceptions(tile, group, base, header, exceptions);
    if (exceptions > kMaxExceptions) return false;
  }
  header[0] = Summary::of(base, exceptions).word;
  return true;
}

[[gnu::always_inline]] inline void decode(const std::byte* __restrict body, std::uint32_t base,
                                          PlainTile& __restrict tile) {
  const auto word = [body](std::size_t index) {
    std::uint32_t loaded = 0;
    std::memcpy(&loaded, body + index * sizeof loaded, sizeof loaded);
    return loaded;
  };
  for (std::size_t i = 0; i < kQuarterWords; ++i) {
    Quad quad{.a = word(i), .b = word(i + kQuarterWords), .c = word(i + 2 * kQuarterWords), .d = 0};
    unpack(quad, base);
    tile.words[i] = quad.a;
    tile.words[i + kQuarterWords] = quad.b;
    tile.words[i + 2 * kQuarterWords] = quad.c;
    tile.words[i + 3 * kQuarterWords] = quad.d;
  }
}

struct Codec {
  bool (*encode)(const PlainTile&, Body&, Header&);
  void (*decode)(const std::byte*, std::uint32_t, PlainTile&);
};

#ifdef __x86_64__
[[gnu::target("avx2")]] bool avx2_encode(const PlainTile& tile, Body& body, Header& header) {
  return encode(tile, body, header);
}
[[gnu::target("avx2")]] void avx2_decode(const std::byte* body, std::uint32_t base,
                                         PlainTile& tile) {
  decode(body, base, tile);
}
#endif

Codec fastest_codec() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return {.encode = avx2_encode, .decode = avx2_decode};
#endif
  return {.encode = encode, .decode = decode};
}

Header load_header(const std::byte* from) {
  Header header;
  std::memcpy(header.data(), from, sizeof header);
  return header;
}

}  // namespace

void pack_tile(const PlainTile& from, TileRef to, std::uint32_t& spilled, bool bypass_cache) {
  alignas(64) Body body;
  Header header{};
  if (fastest_codec().encode(from, body, header)) {
    store(to.body(), body.data(), kBodyBytes, bypass_cache);
  } else {
    const std::uint32_t slot = std::atomic_ref(spilled).fetch_add(1, std::memory_order_relaxed);
    if (to.spill(slot) == nullptr) return;
    header = {Summary::of(0, Summary::kSpilled).word, slot};
    store(to.body(), from.words.data(), kBodyBytes, bypass_cache);
    store(to.spill(slot), &from.words[body.size()], kQuarterBytes, bypass_cache);
  }
  store(to.header(), header.data(), kHeaderBytes, bypass_cache);
}

void unpack_tile(TileRef from, PlainTile& to) {
  const Header header = load_header(from.header());
  const Summary summary{header[0]};
  auto* bytes = reinterpret_cast<std::byte*>(to.words.data());
  if (const std::byte* spill = summary.spilled() ? from.spill(header[1]) : nullptr) {
    std::memcpy(bytes, from.body(), kBodyBytes);
    std::memcpy(bytes + kBodyBytes, spill, kQuarterBytes);
    return;
  }
  fastest_codec().decode(from.body(), summary.base(), to);
  for (std::uint32_t i = 1; i <= std::min(summary.exceptions(), kMaxExceptions); ++i) {
    const auto value = static_cast<std::uint16_t>(header[i]);
    std::memcpy(bytes + position_of(header[i]) * sizeof value, &value, sizeof value);
  }
}

bool has_valid_headers(const std::byte* buffer, Layout layout) {
  for (std::uint32_t tile = 0; tile < layout.tiles; ++tile) {
    const Header header = load_header(buffer + layout.header_at(tile));
    const Summary summary{header[0]};
    const auto in_tile = [](std::uint32_t exception) { return exception >> 16U < kTileValues; };
    const bool valid =
        summary.spilled()
            ? header[1] < layout.spill_slots
            : summary.exceptions() <= kMaxExceptions && (summary.base() & ~kExponent) == 0 &&
                  summary.base() <= base_for(kExponent) &&
                  std::ranges::all_of(std::span(header).subspan(1, summary.exceptions()), in_tile);
    if (!valid) return false;
  }
  return true;
}

}  // namespace kvferry::detail::cpu
