// Tracks which cells of a span the prefill has written so far.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "layout/election.hpp"
#include "layout/limits.hpp"

namespace kvferry::detail {

/// For each layer, the token position up to which the layer is written. Positions only grow. A
/// state plane counts as written once its layer has reached the span's stop.
struct Readiness {
  static constexpr std::int64_t kNothing = -1;

  struct Mark {
    int layer = 0;
    std::int64_t stop = 0;
  };

  static Readiness whole() { return {.everywhere = kMaxTokens}; }

  [[nodiscard]] bool empty() const { return everywhere == kNothing && marks.empty(); }
  [[nodiscard]] std::int64_t at(int layer) const;
  void merge(const Readiness& more);

  /// A position that all layers have reached.
  std::int64_t everywhere = kNothing;
  std::vector<Mark> marks{};  ///< Layers that are further ahead, ascending by layer.
};

auto fields(MaybeConst<Readiness::Mark> auto& x) { return std::tie(x.layer, x.stop); }
auto fields(MaybeConst<Readiness> auto& x) { return std::tie(x.everywhere, x.marks); }

/// Validates a `Readiness` that came from a peer.
void validate(const Readiness& ready);

/// Returns a layer of `span` that is not fully written, if there is one.
std::optional<int> unready_layer(const Readiness& ready, const SpanData& span);

/// Whether all cells of `boxes`, which lie within `span`, are written.
bool covers(const Readiness& ready, const std::vector<Box>& boxes, const SpanData& span);

/// The cells of `share`, a share of `span`, that are written in `now` but not in `before`.
Share newly_ready(const Share& share, const SpanData& span, const Readiness& before,
                  const Readiness& now);

}  // namespace kvferry::detail
