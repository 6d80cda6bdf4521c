#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/buffer.hpp"

namespace kvferry::baselines {

using namespace detail;

/// Three simple ways to copy equal fragments, whose size is a multiple of 16, between the host and
/// GPU 0. They validate nothing, and their address lists are built and uploaded before timing.
class HostFragments {
 public:
  HostFragments(std::span<const std::uint64_t> sources, std::span<const std::uint64_t> destinations,
                std::size_t bytes, Stream stream);

  /// Copies with a kernel that has one block on every SM.
  void kernel() const;
  /// Copy the first `count` fragments, with one DMA batch or with one cudaMemcpyAsync each.
  void batch(std::size_t count);
  void one_call_each(std::size_t count) const;

 private:
  std::vector<void*> from_;
  std::vector<void*> to_;
  std::vector<std::size_t> sizes_;
  Buffer lists_;
  Stream stream_;
};

/// Defined in cuda/gather_kernel.cu. One block on every SM; four 16-byte loads in flight per
/// thread.
void launch_gather_kernel(void* const* from, void* const* to, std::size_t count, std::size_t bytes,
                          unsigned threads, Stream stream);

}  // namespace kvferry::baselines
