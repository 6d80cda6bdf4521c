#pragma once

#include <cstdint>
#include <memory>

#include "layout/plan.hpp"
#include "runtime/buffer.hpp"
#include "transport/lane_kind.hpp"

namespace kvferry::detail {

/// The cells that one Pull asks for, cut into chunks. A flow numbers its chunks across its waves.
struct Wave {
  std::shared_ptr<const Plan> plan;  ///< The sender's gather, or the receiver's scatter.
  LaneKind lane = LaneKind::tcp;
  Memory memory;  ///< Where this side stages the chunks.
  std::uint64_t chunk_bytes = 0;
  std::uint64_t first = 0;  ///< The number of the wave's first chunk.
  bool pack = false;        ///< Whether chunks may be packed.

  /// One past the number of the last chunk, or 0 for a default-constructed wave.
  [[nodiscard]] std::uint64_t end() const {
    return plan ? first + plan->chunk_count(chunk_bytes) : 0;
  }
  [[nodiscard]] Chunk chunk(std::uint64_t index) const {
    return plan->chunk(index - first, chunk_bytes);
  }
  [[nodiscard]] std::uint64_t bytes() const { return plan->linear_bytes(); }
};

}  // namespace kvferry::detail
