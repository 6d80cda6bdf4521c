#include "baselines/host_fragments.hpp"

#include <algorithm>

#include "runtime/gpu.hpp"
#include "runtime/require.hpp"

namespace kvferry::baselines {

HostFragments::HostFragments(std::span<const std::uint64_t> sources,
                             std::span<const std::uint64_t> destinations, std::size_t bytes,
                             Stream stream)
    : sizes_(sources.size(), bytes),
      lists_(Memory::of(Device::gpu()), 2 * sources.size_bytes()),
      stream_(stream) {
  require(sources.size() == destinations.size() && bytes % 16 == 0, "the fragments are uneven");
  for (const std::uint64_t address : sources) from_.push_back(reinterpret_cast<void*>(address));
  for (const std::uint64_t address : destinations) to_.push_back(reinterpret_cast<void*>(address));
  const std::size_t half = sources.size_bytes();
  copy_and_wait(lists_.data(), sources.data(), half, Device::gpu());
  copy_and_wait(lists_.data() + half, destinations.data(), half, Device::gpu());
}

void HostFragments::kernel() const {
  const auto* lists = reinterpret_cast<void* const*>(lists_.data());
  launch_gather_kernel(lists, lists + from_.size(), from_.size(), sizes_[0], 1024, stream_);
}

void HostFragments::batch(std::size_t count) {
  gpu::copy_batch(to_.data(), from_.data(), sizes_.data(), std::min(count, to_.size()), stream_);
}

void HostFragments::one_call_each(std::size_t count) const {
  for (std::size_t i = 0; i < std::min(count, to_.size()); ++i) {
    gpu::copy_async(to_[i], from_[i], sizes_[i], stream_);
  }
}

}  // namespace kvferry::baselines
