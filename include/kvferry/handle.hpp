// The handle through which a caller follows a copy, a transfer, a put or a restore.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/device.hpp"
#include "kvferry/error.hpp"
#include "kvferry/export.hpp"
#include "kvferry/spec.hpp"
#include "kvferry/stats.hpp"

namespace kvferry {

namespace detail {
class HandleState;
}

using Seconds = std::chrono::duration<double>;

/// Names the cells of a send that prefill has written.
struct ReadyOptions {
  /// Global layer ids; all by default. Layers that the span lacks are ignored.
  std::optional<std::vector<int>> layers{};
  /// Token positions; all by default. The range must leave no gap after the tokens that are already
  /// ready.
  std::optional<Range> tokens{};
  Stream stream{};     ///< The cells are ready once the work now on this stream has finished.
  std::string meta{};  ///< If not empty, replaces the send's `meta`.
};

/// An asynchronous operation. The caller may reuse the operation's blocks once `done()` is true, or
/// `wait` has returned or thrown. Thread-safe. Dropping a handle cancels nothing.
class KVFERRY_API Handle {
 public:
  explicit Handle(std::shared_ptr<detail::HandleState> state) : state_(std::move(state)) {}

  [[nodiscard]] bool done() const;
  /// Empty until the operation is done, and after success.
  [[nodiscard]] std::optional<Error> error() const;
  /// Zeros until the operation is done.
  [[nodiscard]] Stats stats() const;
  /// The sender's `meta`, once a receive has succeeded; otherwise empty.
  [[nodiscard]] std::string meta() const;

  /// For a send that was started with `ready = false`: lets receivers read more cells. Does nothing
  /// once the send is done.
  void ready(const ReadyOptions& options = {}) const;

  /// Requests cancellation and returns at once. The blocks stay in use until `done()` is true.
  void cancel() const;
  /// Waits for the operation and throws its error, if any. If `timeout` expires, cancels the
  /// operation and waits until nothing touches its blocks.
  void wait(std::optional<Seconds> timeout = {}) const;
  /// Waits up to `timeout` and returns `done()`. Neither cancels the operation nor throws its
  /// error.
  [[nodiscard]] bool done_within(Seconds timeout) const;

  /// Whether all planes of `layer` and of the layers before it are in place. Only a restore reports
  /// layers before it is done.
  [[nodiscard]] bool layer_done(int layer) const;
  /// The share of a restore's layers that are in place. Empty until its copy has begun or is on the
  /// GPU's queue, and after a failure. Any other operation reports only its success, as 1.
  [[nodiscard]] std::optional<double> progress() const;
  /// Makes later work on `stream` wait until `layer_done(layer)`, or throws the error that keeps
  /// the layer from arriving. Where the GPU cannot do the waiting, this call blocks instead.
  void wait_layer(int layer, Stream stream = {}) const;
  /// Like `wait_layer`, but returns false after `timeout`, and cancels nothing.
  [[nodiscard]] bool wait_layer_within(int layer, Stream stream, Seconds timeout) const;

 private:
  friend class Completions;
  std::shared_ptr<detail::HandleState> state_;
};

}  // namespace kvferry
