#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "runtime/buffer.hpp"
#include "staging/credits.hpp"

namespace kvferry::detail {

/// The memory behind regions: allocated once, and registered with the transport once. Its owner
/// drains the work on it first; it is then unregistered, then freed.
class Arena {
 public:
  /// The transport's record of the memory. Dropping it unregisters.
  using Registration = std::shared_ptr<void>;

  Arena(Memory memory, std::uint64_t bytes,
        const std::function<Registration(const Buffer&)>& register_memory)
      : buffer_(memory, bytes), registration_(register_memory(buffer_)) {}

  /// Where `bytes` at the start of `region` lie. Throws unless they fit it, and it fits the arena.
  [[nodiscard]] std::byte* address(const Region& region, std::uint64_t bytes) const;

  [[nodiscard]] void* registration() const { return registration_.get(); }
  [[nodiscard]] std::uint64_t size() const { return buffer_.size(); }

 private:
  Buffer buffer_;
  Registration registration_;
};

}  // namespace kvferry::detail
