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

/// Cells of a send that prefill has written.
struct ReadyOptions {
  /// Global ids; all by default. Those that the span lacks are ignored.
  std::optional<std::vector<int>> layers{};
  /// Positions; all by default. They must leave no gap after those that are ready.
  std::optional<Range> tokens{};
  Stream stream{};     ///< They are ready once the work now on this stream has finished.
  std::string meta{};  ///< Unless it is empty, it replaces the send's.
};

/// Work under way. Its blocks are the caller's again once `done()` is true, or `wait` has returned
/// or thrown. Thread-safe; dropping it cancels nothing.
class KVFERRY_API Handle {
 public:
  explicit Handle(std::shared_ptr<detail::HandleState> state) : state_(std::move(state)) {}

  [[nodiscard]] bool done() const;
  /// Empty until it is done, and after success.
  [[nodiscard]] std::optional<Error> error() const;
  /// Zeros until it is done.
  [[nodiscard]] Stats stats() const;
  /// What came along with a receive that has succeeded; otherwise empty.
  [[nodiscard]] std::string meta() const;

  /// For a send that was started with `ready = false`: lets receivers read more of it. Does nothing
  /// once it is done.
  void ready(const ReadyOptions& options = {}) const;

  /// Only asks: the blocks are in use until it is done.
  void cancel() const;
  /// Throws its error, if any. An expired wait cancels and drains first.
  void wait(std::optional<Seconds> timeout = {}) const;
  /// Waits up to `timeout` and tells whether it is done; neither cancels nor throws its error.
  [[nodiscard]] bool done_within(Seconds timeout) const;

  /// Whether all planes of this layer and of those before it are in place. Only a restore knows
  /// that before it is done.
  [[nodiscard]] bool layer_done(int layer) const;
  /// Makes later work on `stream` wait until `layer_done`, or throws the error that prevents that.
  /// Where the GPU cannot wait for it, this call does.
  void wait_layer(int layer, Stream stream = {}) const;
  /// The same, but it gives up after `timeout`, cancelling nothing, and then returns false.
  [[nodiscard]] bool wait_layer_within(int layer, Stream stream, Seconds timeout) const;

 private:
  friend class Completions;
  std::shared_ptr<detail::HandleState> state_;
};

}  // namespace kvferry
