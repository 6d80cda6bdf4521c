#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "runtime/gpu.hpp"

namespace kvferry::test {

using Pin = std::unique_ptr<void, void (*)(void*) noexcept>;

/// Registers the memory with the GPU, for as long as the result lives.
inline Pin pin(std::span<std::byte> memory) {
  const detail::gpu::DeviceScope scope(0);
  detail::gpu::pin(memory.data(), memory.size());
  return {memory.data(), detail::gpu::unpin};
}

}  // namespace kvferry::test
