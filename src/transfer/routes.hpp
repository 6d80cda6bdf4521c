// How a receive gets at its sources: which are read directly, and the plans that follow. Pure.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transfer/ground.hpp"

namespace kvferry::detail {

/// One source's offer, and what is known of the way to it.
struct Source {
  SpanPtr span;          ///< Of the mapped cache, unless there is an obstacle.
  std::string obstacle;  ///< Why it cannot be read directly, or empty.
  bool carries_device_memory = false;
  std::uint64_t host_chunk_bytes = 0;
  std::uint64_t device_chunk_bytes = 0;
};

/// How one source's share is staged.
struct Staging {
  std::shared_ptr<const Plan> scatter;
  Memory memory;
  std::uint64_t chunk_bytes = 0;
  std::uint64_t chunks = 0;
};

struct Routes {
  struct Route {
    Share share;
    std::optional<Staging> staging;  ///< Empty for a direct share, and for an empty one.
  };

  std::vector<Route> sources;
  std::shared_ptr<const Plan> direct;  ///< All direct shares together, or null.
};

/// Elects, and plans each share. Throws a mismatch where the sources do not fit the destination.
Routes choose_routes(std::span<const Source* const> sources, const SpanData& destination,
                     const Ground& ground);

}  // namespace kvferry::detail
