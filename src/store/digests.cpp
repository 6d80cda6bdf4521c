#include "store/digests.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace kvferry::detail::store {
namespace {

template <typename Word>
Word take(std::string_view& data) {
  Word word{};
  std::memcpy(&word, &data.front(), sizeof word);
  data.remove_prefix(sizeof word);
  return word;
}

using State = std::array<std::uint32_t, 8>;

/// The first 32 bits of the fractions of the first primes' square and cube roots.
struct Constants {
  State initial{};
  std::array<std::uint32_t, 64> rounds{};

  Constants() {
    const auto fraction = [](double root) {
      return static_cast<std::uint32_t>((root - std::floor(root)) * 0x1p32);
    };
    std::size_t found = 0;
    for (int number = 2; found < rounds.size(); ++number) {
      int divisor = 2;
      while (number % divisor != 0) ++divisor;
      if (divisor < number) continue;
      if (found < initial.size()) initial[found] = fraction(std::sqrt(number));
      rounds[found++] = fraction(std::cbrt(number));
    }
  }
};

/// Takes all whole blocks off `data`.
void compress(State& state, std::string_view& data, const Constants& constants) {
  using std::rotr;
  while (data.size() >= 64) {
    std::array<std::uint32_t, 64> w{};
    for (std::size_t i = 0; i < 16; ++i) w[i] = __builtin_bswap32(take<std::uint32_t>(data));
    for (std::size_t i = 16; i < 64; ++i) {
      w[i] = w[i - 16] + (rotr(w[i - 15], 7) ^ rotr(w[i - 15], 18) ^ w[i - 15] >> 3U) + w[i - 7] +
             (rotr(w[i - 2], 17) ^ rotr(w[i - 2], 19) ^ w[i - 2] >> 10U);
    }
    State next = state;
    for (std::size_t i = 0; i < 64; ++i) {
      const auto [a, b, c, d, e, f, g, h] = next;
      const std::uint32_t mixed = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) +
                                  ((e & f) ^ (~e & g)) + constants.rounds[i] + w[i];
      const std::uint32_t majority = (a & b) ^ (a & c) ^ (b & c);
      next = {
          mixed + (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + majority, a, b, c, d + mixed, e, f, g};
    }
    for (std::size_t i = 0; i < state.size(); ++i) state[i] += next[i];
  }
}

constexpr std::array<std::uint64_t, 5> kPrimes{0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F,
                                               0x165667B19E3779F9, 0x85EBCA77C2B2AE63,
                                               0x27D4EB2F165667C5};

std::uint64_t absorb(std::uint64_t lane, std::uint64_t word) {
  return std::rotl(lane + word * kPrimes[1], 31) * kPrimes[0];
}

}  // namespace

std::string sha256(std::string_view data) {
  static const Constants constants;
  const std::uint64_t bits = __builtin_bswap64(std::uint64_t{data.size()} * 8);
  State state = constants.initial;
  compress(state, data, constants);
  std::string last(data.size() + 1 + sizeof bits <= 64 ? 64 : 128, '\0');
  last[data.copy(last.data(), data.size())] = '\x80';
  std::memcpy(&last[last.size() - sizeof bits], &bits, sizeof bits);
  data = last;
  compress(state, data, constants);
  for (std::uint32_t& word : state) word = __builtin_bswap32(word);
  return {reinterpret_cast<const char*>(state.data()), sizeof state};
}

std::uint64_t xxh64(std::string_view data, std::uint64_t seed) {
  const std::uint64_t size = data.size();
  std::uint64_t hash = seed + kPrimes[4];
  if (size >= 32) {
    std::array lanes{seed + kPrimes[0] + kPrimes[1], seed + kPrimes[1], seed, seed - kPrimes[0]};
    while (data.size() >= 32) {
      for (std::uint64_t& lane : lanes) lane = absorb(lane, take<std::uint64_t>(data));
    }
    hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
           std::rotl(lanes[3], 18);
    for (const std::uint64_t lane : lanes)
      hash = (hash ^ absorb(0, lane)) * kPrimes[0] + kPrimes[3];
  }
  hash += size;
  while (data.size() >= 8) {
    hash = std::rotl(hash ^ absorb(0, take<std::uint64_t>(data)), 27) * kPrimes[0] + kPrimes[3];
  }
  if (data.size() >= 4) {
    hash = std::rotl(hash ^ take<std::uint32_t>(data) * kPrimes[0], 23) * kPrimes[1] + kPrimes[2];
  }
  while (!data.empty())
    hash = std::rotl(hash ^ take<std::uint8_t>(data) * kPrimes[4], 11) * kPrimes[0];
  hash = (hash ^ hash >> 33U) * kPrimes[1];
  hash = (hash ^ hash >> 29U) * kPrimes[2];
  return hash ^ hash >> 32U;
}

}  // namespace kvferry::detail::store
