#include "copy/cpu/run_segments.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail::cpu {

void run_segments(std::span<const Segment> segments) {
  // Treat the segments as one concatenated range, and cut that range into equal tasks.
  std::vector<std::pair<std::size_t, std::uint64_t>> starts;
  std::uint64_t next = 0;
  for (std::size_t i = 0; i < segments.size(); next -= segments[i++].bytes) {
    for (; next < segments[i].bytes; next += kTaskBytes) starts.emplace_back(i, next);
  }
  for_each_task(starts.size(), [&](std::size_t task) {
    auto [index, offset] = starts[task];
    for (std::uint64_t left = kTaskBytes; left > 0 && index < segments.size(); offset = 0) {
      const Segment& segment = segments[index++];
      const std::uint64_t bytes = std::min(left, segment.bytes - offset);
      std::memcpy(reinterpret_cast<void*>(segment.destination + offset),
                  reinterpret_cast<const void*>(segment.source + offset), bytes);
      left -= bytes;
    }
  });
}

}  // namespace kvferry::detail::cpu
