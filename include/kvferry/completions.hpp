#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kvferry/export.hpp"
#include "kvferry/handle.hpp"

namespace kvferry {

/// Tells which of many handles are done, at a cost that follows only those. Thread-safe.
class KVFERRY_API Completions {
 public:
  Completions();

  /// `collect` returns `tag` once, when the handle is done. It may be done already.
  void add(const Handle& handle, std::uint64_t tag) const;
  /// The tags that are due, oldest first. It waits up to `timeout` for the first.
  [[nodiscard]] std::vector<std::uint64_t> collect(Seconds timeout = Seconds(0)) const;
  /// For an event loop: readable while a tag is due. Only `collect` may read it.
  [[nodiscard]] int descriptor() const;

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace kvferry
