// How a receive gets at its sources: which are read directly, and the plans that follow. Pure.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transfer/protocol/protocol_state.hpp"

namespace kvferry::detail {

/// One source's offer, and what is known of the way to it.
struct Source {
  SpanPtr span;          ///< Of the mapped cache, unless there is an obstacle.
  std::string obstacle;  ///< Why it cannot be read directly, or empty.
  bool carries_device_memory = false;
  std::uint64_t host_chunk_bytes = 0;
  std::uint64_t device_chunk_bytes = 0;
};

/// Through what one source's share is staged.
struct Staging {
  Memory memory;
  std::uint64_t largest_chunk_bytes = 0;
};

struct Route {
  Share share;
  std::optional<Staging> staging;  ///< Empty for a direct share, and for an empty one.
};

/// Elects, and returns a route for each source. Throws a mismatch where they do not fit.
std::vector<Route> choose_routes(std::span<const Source* const> sources,
                                 const SpanData& destination, const ProtocolState& state);

/// The scatter of `cells`, whose chunks are numbered from `first`. `busy`: other chunks are under
/// way.
Wave plan_wave(const Staging& staging, const SpanData& source, const Share& cells,
               const SpanData& destination, std::uint64_t first, bool busy);

}  // namespace kvferry::detail
