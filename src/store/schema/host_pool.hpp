// The pool: the shared host memory that holds a store's pages.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail::store {

/// The size of a slot, the pool's unit of allocation. It grows with the pool, so that every slot's
/// number fits the 32-bit entries of a plan's block table.
inline std::uint64_t slot_bytes_for(std::uint64_t pool_bytes) {
  return std::max<std::uint64_t>(256, std::bit_ceil(pool_bytes) >> 31U);
}

/// This process's mapping of a pool. The memory is a memfd with no name in any file system, so a
/// crash cannot leave it behind.
class HostPool {
 public:
  /// Creates a pool. Physical memory is committed as it is first written.
  explicit HostPool(std::uint64_t bytes);
  /// Maps the pool of another process, given its descriptor.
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
