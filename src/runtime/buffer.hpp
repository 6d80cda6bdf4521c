// Owned host, pinned and device memory.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "kvferry/device.hpp"

namespace kvferry::detail {

/// A kind of memory. Pinned memory is host memory that GPUs can address.
struct Memory {
  enum class Kind : std::uint8_t { host, pinned, device };

  Kind kind = Kind::host;
  int gpu = 0;  ///< The GPU that holds the memory, or through which the memory was pinned.

  static Memory of(Device device) {
    return device.is_gpu() ? Memory{.kind = Kind::device, .gpu = device.index} : Memory{};
  }

  auto operator<=>(const Memory&) const = default;
};

/// Owns uninitialised memory, aligned to 256 B at least.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Memory memory, std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return data_ ? data_.get_deleter().bytes : 0; }
  [[nodiscard]] Memory memory() const { return data_.get_deleter().memory; }

 private:
  struct Release {
    Memory memory;
    std::size_t bytes;
    void operator()(std::byte* data) const noexcept;
  };

  std::unique_ptr<std::byte, Release> data_;
};

/// Copies between the host and `device`, ordered after the device's default stream, and waits.
void copy_and_wait(void* to, const void* from, std::size_t bytes, Device device);

/// How many buffers, streams and events this process has created. Tests check that a warm transfer
/// creates none.
std::uint64_t allocation_count();
void count_allocation();

}  // namespace kvferry::detail
