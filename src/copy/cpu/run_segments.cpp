#include "copy/cpu/run_segments.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail::cpu {
namespace {

constexpr std::uint64_t kTaskBytes = 1U << 20U;

/// The segments, laid end to end and cut into equal tasks.
class SegmentBatch final : public ThreadPool::Batch {
 public:
  explicit SegmentBatch(std::span<const Segment> segments) : segments_(segments) {
    std::uint64_t next = 0;
    for (std::size_t i = 0; i < segments.size(); next -= segments[i++].bytes) {
      for (; next < segments[i].bytes; next += kTaskBytes) starts_.emplace_back(i, next);
    }
  }

  [[nodiscard]] std::size_t tasks() const { return starts_.size(); }

  void run(std::size_t task) noexcept override {
    auto [index, offset] = starts_[task];
    for (std::uint64_t left = kTaskBytes; left > 0 && index < segments_.size(); offset = 0) {
      const Segment& segment = segments_[index++];
      const std::uint64_t bytes = std::min(left, segment.bytes - offset);
      std::memcpy(reinterpret_cast<void*>(segment.destination + offset),
                  reinterpret_cast<const void*>(segment.source + offset), bytes);
      left -= bytes;
    }
  }

 private:
  std::span<const Segment> segments_;
  std::vector<std::pair<std::size_t, std::uint64_t>> starts_;  ///< A segment, and a byte in it.
};

}  // namespace

void run_segments(std::span<const Segment> segments) {
  SegmentBatch batch(segments);
  if (batch.tasks() == 1) {
    batch.run(0);
  } else if (batch.tasks() > 1) {
    ThreadPool::shared().run(batch, batch.tasks());
  }
}

}  // namespace kvferry::detail::cpu
