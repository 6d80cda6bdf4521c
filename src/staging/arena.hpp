#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "runtime/buffer.hpp"
#include "staging/credits.hpp"

namespace kvferry::detail {

/// An agent's staging memory: one arena for each kind of memory, made on first use and then kept.
/// The owner must end all work on the arenas before destroying them.
class Arenas {
 public:
  /// `arena_bytes` is the agent's option. With `shareable`, arenas are made so that peers on this
  /// host can map them, where the system allows that.
  Arenas(std::uint64_t arena_bytes, bool shareable)
      : arena_bytes_(arena_bytes), shareable_(shareable) {}

  const std::shared_ptr<const Buffer>& in(Memory memory);
  /// The same arena. Throws unless it can be mapped.
  const std::shared_ptr<const Buffer>& shared(Memory memory);
  /// The arena of `region`. Throws unless the region lies within it.
  const Buffer& containing(const ArenaRegion& region);

  [[nodiscard]] std::uint64_t total_bytes() const { return total_bytes_; }

 private:
  const std::shared_ptr<const Buffer>& make(Memory memory, bool shareable);

  std::uint64_t arena_bytes_;
  bool shareable_;
  std::map<Memory, std::shared_ptr<const Buffer>> arenas_;
  std::uint64_t total_bytes_ = 0;
};

}  // namespace kvferry::detail
