// Stated in docs/failures.md. That of a message's size is the transport's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvferry::detail {

constexpr std::int64_t kMaxKeyBytes = 1024;
constexpr std::int64_t kMaxMetaBytes = 65536;
constexpr std::int64_t kMaxReceivers = 65536;
/// Of an agent's open sends, and likewise of its open receives.
constexpr std::size_t kMaxOpen = 16384;
/// Of the agents that read from one, and likewise of those that it reads from.
constexpr std::size_t kMaxPeers = 1024;

}  // namespace kvferry::detail
