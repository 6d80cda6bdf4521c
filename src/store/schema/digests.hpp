// The hash functions of page keys and of the disk format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvferry::detail::store {

/// Returns the 32 raw bytes of the digest.
std::string sha256(std::string_view data);
/// The XXH64 function of xxHash.
std::uint64_t xxh64(std::string_view data, std::uint64_t seed);

}  // namespace kvferry::detail::store
