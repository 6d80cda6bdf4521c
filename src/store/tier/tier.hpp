// The interface to storage below host memory. disk_tier.hpp implements it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace kvferry::detail::store {

/// Stores immutable records, each a label and some data. A tier knows nothing of pages.
/// Thread-safe. Failures of single records are returned as a Status, and never thrown.
class Tier {
 public:
  enum class Status : std::uint8_t {
    ok,
    full,
    corrupt,
    failed,
    transient,  ///< Out of descriptors or memory. The record itself may be intact.
  };

  struct Record {
    Status status = Status::ok;
    std::uint64_t id = 0;  ///< Never 0, and higher for a later record.
    std::string_view label{};
    std::uint64_t data_bytes = 0;
  };

  Tier() = default;
  virtual ~Tier() = default;
  Tier(const Tier&) = delete;
  Tier& operator=(const Tier&) = delete;
  Tier(Tier&&) = delete;
  Tier& operator=(Tier&&) = delete;

  /// How many bytes of the tier's capacity a record of these sizes takes.
  [[nodiscard]] virtual std::uint64_t footprint(std::uint64_t label_bytes,
                                                std::uint64_t data_bytes) const = 0;
  /// Visits each record that earlier runs left. Call once, before any read, write or erasure.
  virtual void scan(const std::function<void(const Record&)>& visit) = 0;
  /// Adds a record atomically: it appears whole or not at all.
  virtual Record write(std::string_view label, std::span<const std::byte> data) = 0;
  /// Returns `ok` only if the record has this label, and `data` now holds exactly what was written.
  virtual Status read(std::uint64_t id, std::string_view label, std::span<std::byte> data) = 0;
  virtual void erase(std::uint64_t id) = 0;
};

}  // namespace kvferry::detail::store
