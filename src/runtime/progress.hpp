#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "kvferry/device.hpp"

namespace kvferry::detail {

/// Where a GPU tells of complete layers: it sets a pinned word to `base` plus their number. The
/// word only ever advances, and is never freed, since a stream may come to its wait at any time.
struct LayerSignal {
  std::uint32_t* word = nullptr;
  std::uint32_t base = 0;
};

/// How many layers of a move are complete. One thread reports, and any may ask.
class Progress {
 public:
  /// Their ids, ascending.
  explicit Progress(std::vector<int> layers) : layers_(std::move(layers)) {}

  void report(std::uint32_t layers_done) { done_.store(layers_done, std::memory_order_release); }
  /// From now on `gpu` reports. Its work must be enqueued already, or a wait could block it.
  void follow_signal(LayerSignal signal, int gpu);

  /// Whether all of its layers up to this id are complete.
  [[nodiscard]] bool reached(int layer) const;
  /// Has `stream` wait until `reached`. False if only the host can wait for that, as yet.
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
