#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "runtime/buffer.hpp"
#include "staging/credits.hpp"

namespace kvferry::detail {

/// The staging memory that regions refer to. An arena is allocated once and registered with the
/// transport once. The owner must drain all work on an arena before destroying it; the destructor
/// unregisters the memory and then frees it.
class Arena {
 public:
  /// The transport's record of the memory. Destroying the record unregisters the memory.
  using Registration = std::shared_ptr<void>;

  Arena(Memory memory, std::uint64_t bytes,
        const std::function<Registration(const Buffer&)>& register_memory)
      : buffer_(memory, bytes), registration_(register_memory(buffer_)) {}

  /// The address of `region`. Throws unless `bytes` fit the region, and the region fits the arena.
  [[nodiscard]] std::byte* address(const ArenaRegion& region, std::uint64_t bytes) const;

  [[nodiscard]] void* registration() const { return registration_.get(); }
  [[nodiscard]] std::uint64_t size() const { return buffer_.size(); }

 private:
  Buffer buffer_;
  Registration registration_;
};

}  // namespace kvferry::detail
