// A tier that only one store uses. That store keeps an index of it, and decides what is erased.
#pragma once

#include <cstdint>
#include <functional>
#include <iomanip>
#include <span>
#include <string>
#include <string_view>

#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

/// A local tier's objects are called records. A record has an id, which is never 0 or reused.
inline std::string record_name(std::uint64_t id) {
  return concat(std::hex, std::setfill('0'), std::setw(16), id);
}

/// What a scan tells of one record.
struct ScannedRecord {
  TierStatus status = TierStatus::ok;
  std::uint64_t id = 0;
  std::string_view label{};  ///< Empty if the record was seen before, and this is a later use.
  std::uint64_t data_bytes = 0;
};

/// A read is `ok` only if the record also has the object's label.
class LocalTier : public Tier {
 public:
  /// How many bytes of the tier's capacity a record of these sizes takes.
  [[nodiscard]] virtual std::uint64_t footprint(std::uint64_t label_bytes,
                                                std::uint64_t data_bytes) const = 0;
  /// Visits the writes and uses of the records that earlier runs left, oldest first. Call once,
  /// before any other call. Returns the highest id that those runs have given out.
  virtual std::uint64_t scan(const std::function<void(const ScannedRecord&)>& visit) = 0;
  /// Remembers, for the next scan, that these records have been used.
  virtual void note_use(std::span<const std::uint64_t> ids) = 0;
  /// Returns how many of the records are still there.
  virtual std::uint64_t erase(std::span<const std::uint64_t> ids) = 0;
};

}  // namespace kvferry::detail::store
