// Replaces src/topk/cuda/ptx.cuh with plain C++, by coming first on the include path.
#pragma once

#include "runtime/cuda/warp.cuh"

namespace kvferry::detail::topk {

inline void count_if_at_least(std::uint32_t& count, float score, float least) {
  if (score >= least) ++count;
}

inline std::uint32_t add_on_first_lane(std::uint32_t* counter, std::uint32_t amount) {
  return lane_id() == 0 ? atomicAdd(counter, amount) : 0;
}

inline std::uint32_t add_one(std::uint32_t* counter) { return atomicAdd(counter, 1); }

inline void append_slots(std::uint32_t* to, std::uint32_t bits, std::uint32_t slot) {
  for (std::uint32_t i = 0; i < 4; ++i) {
    if ((bits >> i & 1U) != 0) *to++ = slot + i;
  }
}

template <std::uint32_t Bytes>
class Appender {
 public:
  explicit Appender(std::uint32_t* first) : next_(first) {}

  void append_if_at_least(float test, float least, std::uint32_t index, float score) {
    if (test >= least) {
      next_[Bytes / 4] = __float_as_uint(score);
      *next_++ = index;
    }
  }

 private:
  std::uint32_t* next_;
};

}  // namespace kvferry::detail::topk
