#pragma once

#include <cstdint>
#include <string>

namespace kvferry {

/// How a copy or a transfer went.
struct Stats {
  /// "local" for a copy; "direct", "staged" or "mixed" for a transfer; "none" if nothing moved.
  std::string path = "none";
  std::string reason;               ///< Why a receive was staged.
  std::uint64_t bytes = 0;          ///< The payload.
  std::uint64_t chunks = 0;         ///< Transport operations, or passes through a bounce buffer.
  std::uint64_t launches = 0;       ///< Kernel launches, or their equivalent on the CPU.
  std::uint64_t staging_bytes = 0;  ///< The most staging memory that it held at once.
  double wait_seconds = 0;          ///< Until the peers and the caller's stream were ready.
  double move_seconds = 0;          ///< From then to the end.
  double total_seconds = 0;         ///< Their sum. For a copy on a GPU, the time to enqueue it.
};

}  // namespace kvferry
