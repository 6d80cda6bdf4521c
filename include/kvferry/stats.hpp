#pragma once

#include <cstdint>
#include <string>

namespace kvferry {

/// Measurements of one copy, transfer, put or restore.
struct Stats {
  /// "local" for a copy; "direct", "staged" or "mixed" for a transfer; "store" for a put or a
  /// restore; "none" if nothing moved.
  std::string path = "none";
  std::string reason;               ///< Why a receive was staged, or why `method` was chosen.
  std::uint64_t bytes = 0;          ///< The payload.
  std::uint64_t chunks = 0;         ///< Transport operations, or passes through a bounce buffer.
  std::uint64_t launches = 0;       ///< Kernel launches, DMA batches, or passes on the CPU.
  std::uint64_t staging_bytes = 0;  ///< The peak of the staging memory held.
  double wait_seconds = 0;          ///< Until the peers and the caller's stream were ready.
  double move_seconds = 0;          ///< From then to the end.
  double total_seconds = 0;         ///< Wait plus move. For a copy on a GPU, the time to enqueue.
  /// Between host and GPU: "kernel", "dma", "bounce" for pageable memory, or "mixed".
  std::string method;
  std::uint64_t sms = 0;  ///< How many SMs the kernel of `method` used.
  /// What carried a transfer: "direct", "shared_memory", "tcp", "ucx", "nixl" or "mixed".
  std::string lane;
  std::uint64_t packed_bytes = 0;  ///< The part of `bytes` that moved in 12 bits a value.
};

}  // namespace kvferry
