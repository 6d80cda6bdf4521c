#pragma once

#include <memory>

#include "kvferry/device.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::detail {

/// An event recorded in a caller's stream. Events are pooled, because a prefill may record one for
/// every layer.
class StreamEvent {
 public:
  /// An empty event, which counts as reached.
  StreamEvent() = default;
  /// Records the current end of `stream`, after which work on `device` must run. Stays empty if
  /// there is nothing to wait for. Throws during a graph capture, naming `operation` in the error.
  StreamEvent(Device device, Stream stream, const char* operation);

  /// Whether the stream had unfinished work when the event was constructed.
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
