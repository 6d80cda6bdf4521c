#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "layout/plan.hpp"
#include "runtime/buffer.hpp"

namespace kvferry::baselines {

using namespace detail;

struct Fragment {
  std::uint64_t from;
  std::uint64_t to;
  std::uint64_t bytes;
};

/// A copy described as a list of fragments, as other systems describe it. To make the comparison
/// fair, neighbours are merged and the list's memory is reused between copies.
class PointerList {
 public:
  explicit PointerList(bool on_gpu) : on_gpu_(on_gpu) {}

  /// Lists the fragments of the whole plan.
  void build(const Plan& plan, const std::byte* linear);
  [[nodiscard]] std::span<const Fragment> fragments() const {
    return {reinterpret_cast<const Fragment*>(host_.data()), count_};
  }
  /// Copies the fragments, with one kernel or on all threads, and waits.
  void run();

 private:
  void append(Fragment fragment);

  bool on_gpu_;
  Buffer host_;
  Buffer device_;
  std::size_t count_ = 0;
};

/// Defined in cuda/list_kernel.cu. One warp for each fragment, on the default stream.
void launch_list_kernel(const Fragment* fragments, std::size_t count);

}  // namespace kvferry::baselines
