// The interface to storage below host memory. store/disk and store/cluster implement it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "runtime/clock.hpp"

namespace kvferry::detail::store {

enum class TierStatus : std::uint8_t {
  ok,
  missing,
  unreachable,  ///< The tier could not tell. The object itself may be intact.
  damaged,      ///< The object has failed its checks.
  full,         ///< For a write.
  not_tried,    ///< As when the deadline came before the object's turn.
  not_wanted,   ///< For a write: the tier has no room for so old a page.
};

/// One object of a batch.
struct TierObject {
  std::string name;
  std::string label{};  ///< What a tier that can list its objects says of this one.
  std::span<std::byte> data{};
  TierStatus status = TierStatus::not_tried;
};

/// Stores immutable objects by name, and knows nothing of pages. Thread-safe. Each call sets the
/// status of its objects, and never throws for one of them.
///
/// A call begins no object after its deadline, but cannot interrupt one that hangs. So no put or
/// lookup calls a tier on its own thread.
class Tier {
 public:
  Tier() = default;
  virtual ~Tier() = default;
  Tier(const Tier&) = delete;
  Tier& operator=(const Tier&) = delete;
  Tier(Tier&&) = delete;
  Tier& operator=(Tier&&) = delete;

  /// An object is `ok` only if its data now holds exactly what was written under that name.
  virtual void read(std::span<TierObject> objects, Time deadline) = 0;
  /// Each object appears whole or not at all.
  virtual void write(std::span<TierObject> objects, Time deadline) = 0;
};

}  // namespace kvferry::detail::store
