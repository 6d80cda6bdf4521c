#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail::store {

/// Parts start at multiples of this, which lets a plan's table name any in 32 bits.
inline std::uint64_t slot_bytes_for(std::uint64_t pool_bytes) {
  return std::max<std::uint64_t>(256, std::bit_ceil(pool_bytes) >> 31U);
}

/// A store's memory, mapped here. It has no name in any file system, so no crash can leave one.
class HostPool {
 public:
  /// A new one. Its memory is taken as it is first written.
  explicit HostPool(std::uint64_t bytes);
  /// Another process's.
  HostPool(UniqueFd file, std::uint64_t bytes);
  ~HostPool();
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;
  HostPool(HostPool&&) = delete;
  HostPool& operator=(HostPool&&) = delete;

  [[nodiscard]] int file() const { return file_.get(); }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t slot_bytes() const { return slot_bytes_for(bytes_); }
  [[nodiscard]] std::byte* at(std::uint32_t slot) const { return data_ + slot * slot_bytes(); }

 private:
  UniqueFd file_;
  std::uint64_t bytes_;
  std::byte* data_;
};

}  // namespace kvferry::detail::store
