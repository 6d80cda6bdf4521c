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

/// A move stated fragment by fragment, as other systems state it. It is given every advantage:
/// neighbours are merged, and its memory is kept from one move to the next.
class PointerList {
 public:
  explicit PointerList(bool on_gpu) : on_gpu_(on_gpu) {}

  /// Lists what the whole plan moves.
  void build(const Plan& plan, const std::byte* packed);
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

/// cuda/list_kernel.cu: a warp for each fragment, on the default stream.
void launch_list_kernel(const Fragment* fragments, std::size_t count);

}  // namespace kvferry::baselines
