#include "store/schema/digests.hpp"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <bit>
#include <cstring>

#include "runtime/require.hpp"

namespace kvferry::detail::store {
namespace {

template <typename Word>
Word read_word(std::string_view& data) {
  Word word{};
  std::memcpy(&word, &data.front(), sizeof word);
  data.remove_prefix(sizeof word);
  return word;
}

constexpr std::array<std::uint64_t, 5> kPrimes{0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F,
                                               0x165667B19E3779F9, 0x85EBCA77C2B2AE63,
                                               0x27D4EB2F165667C5};

std::uint64_t xxh_round(std::uint64_t accumulator, std::uint64_t word) {
  return std::rotl(accumulator + word * kPrimes[1], 31) * kPrimes[0];
}

}  // namespace

std::string sha256(std::string_view data) {
  // Fetched once: OpenSSL would otherwise look the algorithm up under a lock in each call.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  if (algorithm == nullptr ||
      EVP_Digest(data.data(), data.size(), reinterpret_cast<unsigned char*>(digest.data()), nullptr,
                 algorithm, nullptr) != 1) {
    fail(ErrorCode::system, "OpenSSL could not compute a SHA-256");
  }
  return digest;
}

std::uint64_t xxh64(std::string_view data, std::uint64_t seed) {
  const std::uint64_t size = data.size();
  std::uint64_t hash = seed + kPrimes[4];
  if (size >= 32) {
    std::array accumulators{seed + kPrimes[0] + kPrimes[1], seed + kPrimes[1], seed,
                            seed - kPrimes[0]};
    while (data.size() >= 32) {
      for (std::uint64_t& accumulator : accumulators)
        accumulator = xxh_round(accumulator, read_word<std::uint64_t>(data));
    }
    hash = std::rotl(accumulators[0], 1) + std::rotl(accumulators[1], 7) +
           std::rotl(accumulators[2], 12) + std::rotl(accumulators[3], 18);
    for (const std::uint64_t accumulator : accumulators)
      hash = (hash ^ xxh_round(0, accumulator)) * kPrimes[0] + kPrimes[3];
  }
  hash += size;
  while (data.size() >= 8) {
    hash = std::rotl(hash ^ xxh_round(0, read_word<std::uint64_t>(data)), 27) * kPrimes[0] +
           kPrimes[3];
  }
  if (data.size() >= 4) {
    hash =
        std::rotl(hash ^ read_word<std::uint32_t>(data) * kPrimes[0], 23) * kPrimes[1] + kPrimes[2];
  }
  while (!data.empty())
    hash = std::rotl(hash ^ read_word<std::uint8_t>(data) * kPrimes[4], 11) * kPrimes[0];
  hash = (hash ^ hash >> 33U) * kPrimes[1];
  hash = (hash ^ hash >> 29U) * kPrimes[2];
  return hash ^ hash >> 32U;
}

}  // namespace kvferry::detail::store
