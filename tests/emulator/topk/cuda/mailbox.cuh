// Replaces src/topk/cuda/mailbox.cuh with plain C++, by coming first on the include path.
#pragma once

#include <cuda_runtime.h>

namespace kvferry::detail::topk {

class Mailbox {
 public:
  void open() { emulator::open_mailbox(&state_); }
  void expect(std::uint32_t bytes) { emulator::expect_mail(&state_, bytes); }
  void wait(std::uint32_t round) { emulator::wait_for_mail(&state_, round); }

  template <typename T>
  void send(std::uint32_t rank, T* to, T value) {
    *static_cast<T*>(__cluster_map_shared_rank(to, rank)) = value;
    emulator::deliver_mail(__cluster_map_shared_rank(&state_, rank), sizeof value);
  }

 private:
  std::uint64_t state_;
};

}  // namespace kvferry::detail::topk
