// The one place that chooses between the direct path and the staged path. The receiver chooses, for
// each source. transport/ipc/ only tries to map a cache, and reports the outcome. A sender
// whose option is `staged` withholds its handles, so that attempt fails. The lane of a staged
// path is chosen by trial, in transfer/agent/lane_chooser.hpp. Pure.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "kvferry/agent.hpp"
#include "layout/election.hpp"

namespace kvferry::detail {

/// Everything that the choice for one source depends on.
struct PathInputs {
  Path option = Path::automatic;  ///< The receiver's AgentOptions::path.
  Device source{};
  CachePtr mapped{};                     ///< The source's cache, if it is mapped and still exists.
  std::optional<Error> mapping_error{};  ///< Why the attempt to map the cache failed.
};

/// The receiver copies straight out of the source's cache.
struct DirectPath {
  CachePtr mapped;
};

/// The sender gathers chunks, the transport moves them, and the receiver scatters them.
struct StagedPath {
  std::string reason;  ///< Why the path is not direct, for Stats::reason and for errors.
};

using PathChoice = std::variant<DirectPath, StagedPath>;

/// Whether to try to map a cache on `source`. If not, `choose_path` will choose the staged path.
bool should_map(Path option, Device source);

PathChoice choose_path(const PathInputs& inputs);

/// The largest chunks that one agent's arenas take.
struct ChunkLimits {
  std::uint64_t host_bytes = 0;  ///< In host memory, pinned or not.
  std::uint64_t device_bytes = 0;

  [[nodiscard]] std::uint64_t largest(bool through_device) const {
    return through_device ? device_bytes : host_bytes;
  }
};

/// The span that one source offers, and the path to it.
struct OfferedSource {
  SpanPtr span;  ///< On the direct path, a span of the mapped cache.
  PathChoice path;
  ChunkLimits chunk_limits;  ///< What the arenas of both sides take.
};

/// Throws unless a receive can take the chosen paths. `shares` has the cells that each of `sources`
/// was elected for. A source with an empty share is never read, so its path does not matter.
void require_usable_paths(Path option, std::span<const OfferedSource* const> sources,
                          std::span<const Share> shares, const SpanData& destination);

}  // namespace kvferry::detail
