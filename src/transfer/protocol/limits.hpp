// The protocol's limits, as stated in docs/failures.md. transport/link.hpp limits a message's size.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvferry::detail {

constexpr std::int64_t kMaxKeyBytes = 1024;
constexpr std::int64_t kMaxMetaBytes = 65536;
constexpr std::int64_t kMaxReceivers = 65536;
/// Applies separately to an agent's open sends and to its open receives.
constexpr std::size_t kMaxOpenTransfers = 16384;
/// Applies separately to an agent's inbound links and to its outbound links.
constexpr std::size_t kMaxPeers = 1024;

}  // namespace kvferry::detail
