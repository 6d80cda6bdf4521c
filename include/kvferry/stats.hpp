#pragma once

#include <cstdint>
#include <string>

namespace kvferry {

/// How a copy, a transfer, a put or a restore went.
struct Stats {
  /// "local" for a copy; "direct", "staged" or "mixed" for a transfer; "store" for a put or a
  /// restore; "none" if nothing moved.
  std::string path = "none";
  std::string reason;               ///< Why a receive was staged, or why that method ran.
  std::uint64_t bytes = 0;          ///< The payload.
  std::uint64_t chunks = 0;         ///< Transport operations, or passes through a bounce buffer.
  std::uint64_t launches = 0;       ///< Kernel launches, DMA batches, or passes on the CPU.
  std::uint64_t staging_bytes = 0;  ///< The most staging memory that it held at once.
  double wait_seconds = 0;          ///< Until the peers and the caller's stream were ready.
  double move_seconds = 0;          ///< From then to the end.
  double total_seconds = 0;         ///< Their sum. For a copy on a GPU, the time to enqueue it.
  /// Between host and GPU: "kernel", "dma", "bounce" for pageable memory, or "mixed".
  std::string method;
  std::uint64_t sms = 0;  ///< How many SMs that kernel took.
};

}  // namespace kvferry
