#include "runtime/progress.hpp"

#include <algorithm>

#include "runtime/gpu.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {

void LayerProgress::follow_signal(LayerSignal signal, int gpu) {
  signal_ = signal;
  gpu_ = gpu;
  following_.store(true, std::memory_order_release);
}

std::uint32_t LayerProgress::count_through(int layer) const {
  return static_cast<std::uint32_t>(std::ranges::upper_bound(layers_, layer) - layers_.begin());
}

bool LayerProgress::reached(int layer) const {
  const std::uint32_t count = count_through(layer);
  if (done_.load(std::memory_order_acquire) >= count) return true;
  if (!following_.load(std::memory_order_acquire)) return false;
  const std::uint32_t word = std::atomic_ref(*signal_.word).load(std::memory_order_acquire);
  return static_cast<std::int32_t>(word - (signal_.base + count)) >= 0;
}

std::optional<double> LayerProgress::share_done() const {
  const auto pending = std::ranges::partition_point(layers_, [&](int id) { return reached(id); });
  if (pending == layers_.begin() && !following_.load(std::memory_order_acquire))
    return std::nullopt;
  return static_cast<double>(pending - layers_.begin()) / static_cast<double>(layers_.size());
}

bool LayerProgress::enqueue_wait(Stream stream, int layer) const {
  if (reached(layer)) return true;
  if (!following_.load(std::memory_order_acquire)) return false;
  const gpu::DeviceScope scope(gpu_);
  require(!gpu::capturing(stream), "a graph cannot capture the wait for a layer");
  gpu::wait_for_word(stream, signal_.word, signal_.base + count_through(layer));
  return true;
}

}  // namespace kvferry::detail
