// The one place that chooses between the direct path and the staged path. The receiver chooses, for
// each source. transport/ipc/ only tries to map a cache, and reports the outcome. A sender
// whose option is `staged` withholds its handles, so that attempt fails. Pure.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "kvferry/agent.hpp"
#include "layout/election.hpp"
#include "runtime/buffer.hpp"

namespace kvferry::detail {

/// The largest chunks that one agent's arenas take.
struct ChunkLimits {
  std::uint64_t host_bytes = 0;  ///< In host memory, pinned or not.
  std::uint64_t device_bytes = 0;
};

/// Everything that the choice for one source depends on.
struct PathInputs {
  Path option = Path::automatic;  ///< The receiver's AgentOptions::path.
  Device source{};
  Device destination{};
  CachePtr mapped{};                     ///< The source's cache, if it is mapped and still exists.
  std::optional<Error> mapping_error{};  ///< Why the attempt to map the cache failed.
  bool link_carries_device_memory = false;
  ChunkLimits sender_limits{};
  ChunkLimits receiver_limits{};
};

/// The receiver copies straight out of the source's cache.
struct DirectPath {
  CachePtr mapped;
};

/// The sender gathers chunks, the transport moves them, and the receiver scatters them.
struct StagedPath {
  std::string reason;  ///< Why the path is not direct, for Stats::reason and for errors.
  Memory memory;       ///< Where the receiver stages the chunks.
  std::uint64_t max_chunk_bytes = 0;
};

using PathChoice = std::variant<DirectPath, StagedPath>;

/// Whether to try to map a cache on `source`. If not, `choose_path` will choose the staged path.
bool should_map(Path option, Device source);

PathChoice choose_path(const PathInputs& inputs);

/// Where a chunk is staged on its way from or to a cache on `device`. `through_device` says that
/// chunks travel from GPU memory to GPU memory.
Memory staging_memory(Device device, bool through_device);

/// The span that one source offers, and the path to it.
struct OfferedSource {
  SpanPtr span;  ///< On the direct path, a span of the mapped cache.
  PathChoice path;
};

/// Throws unless a receive can take the chosen paths. `shares` has the cells that each of `sources`
/// was elected for. A source with an empty share is never read, so its path does not matter.
void require_usable_paths(Path option, std::span<const OfferedSource* const> sources,
                          std::span<const Share> shares, const SpanData& destination);

}  // namespace kvferry::detail
