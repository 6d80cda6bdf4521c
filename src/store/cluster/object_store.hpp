// What the cluster tier needs of a storage system. python/kvferry/_cluster adapts Mooncake to it.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

/// Named objects that many hosts share, and that the system evicts by itself. Thread-safe. A call
/// may hang for many seconds. None throws: each sets the status of its objects. Once a call has
/// returned, nothing may touch its objects' data.
class ObjectStore {
 public:
  ObjectStore() = default;
  virtual ~ObjectStore() = default;
  ObjectStore(const ObjectStore&) = delete;
  ObjectStore& operator=(const ObjectStore&) = delete;
  ObjectStore(ObjectStore&&) = delete;
  ObjectStore& operator=(ObjectStore&&) = delete;

  /// Called until it returns true, before any other call. Most objects' data lies in `pool`.
  virtual bool join(std::span<std::byte> pool) = 0;
  /// Asks whether the objects exist, which also counts as using them.
  virtual void find(std::span<TierObject> objects) = 0;
  /// An object that has another size than its data is `damaged`.
  virtual void get(std::span<TierObject> objects) = 0;
  /// Without `replace`, an object that exists keeps its bytes, and is `ok`.
  virtual void put(std::span<TierObject> objects, bool replace) = 0;
  /// Removes all objects whose names start with `prefix`. Returns whether that has succeeded.
  virtual bool erase(const std::string& prefix) = 0;
};

}  // namespace kvferry::detail::store
