#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/buffer.hpp"

namespace kvferry::baselines {

using namespace detail;

/// Three plain ways to copy fragments of one size, a multiple of 16, between host and GPU 0. They
/// check nothing, and their lists are made, and on the GPU, beforehand.
class HostFragments {
 public:
  HostFragments(std::span<const std::uint64_t> sources, std::span<const std::uint64_t> destinations,
                std::size_t bytes, Stream stream);

  /// A block on every SM.
  void kernel() const;
  /// These two take only the first `count`.
  void batch(std::size_t count);
  void one_call_each(std::size_t count) const;

 private:
  std::vector<void*> from_;
  std::vector<void*> to_;
  std::vector<std::size_t> sizes_;
  Buffer lists_;
  Stream stream_;
};

/// cuda/gather_kernel.cu: a block on every SM, and 16-byte loads, four in flight in each thread.
void launch_gather_kernel(void* const* from, void* const* to, std::size_t count, std::size_t bytes,
                          unsigned threads, Stream stream);

}  // namespace kvferry::baselines
