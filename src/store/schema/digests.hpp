// The hash functions of page keys and of the disk format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvferry::detail::store {

/// The 32 bytes of FIPS 180-4's SHA-256.
std::string sha256(std::string_view data);
std::uint64_t xxh64(std::string_view data, std::uint64_t seed);

}  // namespace kvferry::detail::store
