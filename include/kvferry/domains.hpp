#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kvferry/device.hpp"
#include "kvferry/export.hpp"

namespace kvferry {

namespace detail {
class Partitions;
}

struct DomainOptions {
  int gpu = 0;
  int count = 2;
  /// By default, partitions are strict: they follow the hardware's groups of SMs. Balanced
  /// partitions get equal shares of the GPU, but can run only smaller clusters.
  bool balanced = false;
  /// A call with fewer scores than this (rows times width) runs on the whole GPU.
  std::int64_t min_scores = std::int64_t{1} << 26;
  /// The caller's stream. Used only to refuse construction during a graph capture.
  Stream stream{};
};

/// Partitions of one GPU's SMs, each with a stream, among which `topk` divides requests.
///
/// The object must outlive all work and graphs that use it. Calls that share the object are
/// serialised. While a graph is capturing such a call, only that capture may use the object.
class KVFERRY_API Domains {
 public:
  /// Throws if the partitions cannot be made, or during a graph capture.
  explicit Domains(const DomainOptions& options = {});

  [[nodiscard]] std::vector<int> sm_counts() const;

 private:
  friend class detail::Partitions;
  std::shared_ptr<detail::Partitions> partitions_;
};

}  // namespace kvferry
