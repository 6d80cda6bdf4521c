// What src/topk/cuda/ptx.cuh does, in plain C++. It is found first, and so takes its place.
#pragma once

#include <cuda_runtime.h>

namespace kvferry::detail::topk {

inline std::uint32_t warp_scan(std::uint32_t value) {
  const auto& all = emulator::exchange(value);
  return std::reduce(all.begin(), all.begin() + threadIdx.x % 32 + 1);
}

inline void count_if_at_least(std::uint32_t& count, float score, float least) {
  if (score >= least) ++count;
}

inline void prefetch_to_l2(const void* address) { emulator::check_read(address, 1); }

inline std::uint32_t add_on_first_lane(std::uint32_t* counter, std::uint32_t amount) {
  return threadIdx.x % 32 == 0 ? atomicAdd(counter, amount) : 0;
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
