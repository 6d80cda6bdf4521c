// Owned host, pinned and device memory.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "kvferry/device.hpp"
#include "runtime/os/unique_fd.hpp"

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
  /// Memory that another process can map: host memory through `file()`, and device memory by IPC.
  static Buffer shareable(Memory memory, std::size_t bytes);
  /// Maps the `file()` of another process's buffer, as host memory that may be pinned.
  static Buffer map(const UniqueFd& file, Memory memory, std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return data_ ? data_.get_deleter().bytes : 0; }
  [[nodiscard]] Memory memory() const { return data_.get_deleter().memory; }
  /// The address of the memory for code that runs on `device`.
  [[nodiscard]] std::byte* data_for(Device device) const;
  [[nodiscard]] const UniqueFd& file() const { return file_; }

 private:
  struct Release {
    Memory memory;
    std::size_t bytes;
    bool mapped;  ///< From a file.
    void operator()(std::byte* data) const noexcept;
  };

  std::unique_ptr<std::byte, Release> data_;
  UniqueFd file_;
  std::uintptr_t gpu_offset_ = 0;
};

/// Copies between the host and `device`, ordered after the device's default stream, and waits.
void copy_and_wait(void* to, const void* from, std::size_t bytes, Device device);

/// How many buffers, streams and events this process has created. Tests check that a warm transfer
/// creates none.
std::uint64_t allocation_count();
void count_allocation();

}  // namespace kvferry::detail
