#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace kvferry::detail::store {

/// A place below host memory for records: a label, and data that never changes. It knows nothing
/// of pages. Thread-safe; its failures are results, never exceptions.
class Tier {
 public:
  enum class Status : std::uint8_t {
    ok,
    full,
    corrupt,
    failed,
    transient,  ///< It failed for want of descriptors or memory, and the record may be sound.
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

  /// What such a record counts toward the capacity.
  [[nodiscard]] virtual std::uint64_t footprint(std::uint64_t label_bytes,
                                                std::uint64_t data_bytes) const = 0;
  /// Tells of each record that earlier runs left. Called once, before all else.
  virtual void scan(const std::function<void(const Record&)>& visit) = 0;
  /// A record appears whole or not at all.
  virtual Record write(std::string_view label, std::span<const std::byte> data) = 0;
  /// `ok` only if the record has this label, and `data` is now just what was written.
  virtual Status read(std::uint64_t id, std::string_view label, std::span<std::byte> data) = 0;
  virtual void erase(std::uint64_t id) = 0;
};

}  // namespace kvferry::detail::store
