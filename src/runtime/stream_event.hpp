#pragma once

#include <memory>

#include "kvferry/device.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail {

/// A point in a caller's stream. Its event is pooled, since prefill may mark every layer.
class StreamEvent {
 public:
  /// Marks nothing, and so is reached.
  StreamEvent() = default;
  /// The present point of the stream that work on `device` is ordered after. `operation` names it,
  /// should a graph be capturing.
  StreamEvent(Device device, Stream stream, const char* operation);

  /// Whether there was anything to wait for.
  explicit operator bool() const { return event_ != nullptr; }
  [[nodiscard]] gpu::Event event() const { return {event_.get()}; }
  [[nodiscard]] bool reached() const { return event_ == nullptr || gpu::reached(event()); }

 private:
  struct ReturnToPool {
    int device;
    void operator()(void* event) const noexcept;
  };

  std::unique_ptr<void, ReturnToPool> event_;
};

}  // namespace kvferry::detail
