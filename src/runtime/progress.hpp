// Layer-by-layer progress of a copy, which host threads and GPU streams can wait for.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "kvferry/device.hpp"

namespace kvferry::detail {

/// How a GPU reports completed layers: it sets a word in pinned memory to `base` plus their count.
/// The word only advances. It is never freed, because a stream may reach its wait at any later
/// time.
struct LayerSignal {
  std::uint32_t* word = nullptr;
  std::uint32_t base = 0;
};

/// Counts the completed layers of a copy. One thread reports, and any thread may query.
class LayerProgress {
 public:
  /// `layers` are the ids of the copy's layers, ascending.
  explicit LayerProgress(std::vector<int> layers) : layers_(std::move(layers)) {}

  void report(std::uint32_t layers_done) { done_.store(layers_done, std::memory_order_release); }
  /// From now on, GPU `gpu` reports through `signal`. The copy must already be enqueued; otherwise
  /// a stream's wait could block the copy itself.
  void follow_signal(LayerSignal signal, int gpu);

  /// Whether all of the copy's layers up to and including id `layer` are complete.
  [[nodiscard]] bool reached(int layer) const;
  /// The share of the layers that are complete, once any is or the GPU's copy is enqueued.
  [[nodiscard]] std::optional<double> share_done() const;
  /// Makes `stream` wait until `reached(layer)`. Returns false if there is no GPU signal to wait
  /// for yet, in which case the caller must wait on the host.
  [[nodiscard]] bool enqueue_wait(Stream stream, int layer) const;

 private:
  [[nodiscard]] std::uint32_t count_through(int layer) const;

  std::vector<int> layers_;
  std::atomic<std::uint32_t> done_{0};
  std::atomic<bool> following_{false};
  LayerSignal signal_;
  int gpu_ = 0;
};

}  // namespace kvferry::detail
