#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kvferry/export.hpp"
#include "kvferry/handle.hpp"

namespace kvferry {

/// A completion queue: reports which of many handles are done. The cost grows with the handles that
/// finish, not with those that are open. Thread-safe.
class KVFERRY_API Completions {
 public:
  Completions();

  /// Makes `collect` return `tag` once, when `handle` is done. The handle may be done already.
  void add(const Handle& handle, std::uint64_t tag) const;
  /// The tags of the handles that have finished, oldest first. Waits up to `timeout` for the first.
  [[nodiscard]] std::vector<std::uint64_t> collect(Seconds timeout = Seconds(0)) const;
  /// A file descriptor for an event loop, readable while `collect` has a tag to return. Only
  /// `collect` may read from it.
  [[nodiscard]] int descriptor() const;

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace kvferry
