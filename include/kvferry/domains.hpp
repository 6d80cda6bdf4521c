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
  /// Strict partitions are cut where the hardware's groups of SMs end. Balanced ones are filled up
  /// to equal shares of the GPU, at the price of smaller clusters.
  bool balanced = false;
  /// A call with fewer scores than this, rows times width, takes the whole GPU.
  std::int64_t min_scores = std::int64_t{1} << 26;
  Stream stream{};  ///< The caller's, only so that a graph capture on it can be refused.
};

/// Partitions of one GPU's SMs, each with a stream, among which `topk` shares out requests.
///
/// It must outlive the work, and the graphs, that use it. Calls that share one take turns; while a
/// graph captures one of them, it is that capture's alone.
class KVFERRY_API Domains {
 public:
  /// Throws if the partitions cannot be made. Not during a graph capture.
  explicit Domains(const DomainOptions& options = {});

  [[nodiscard]] std::vector<int> sm_counts() const;

 private:
  friend class detail::Partitions;
  std::shared_ptr<detail::Partitions> partitions_;
};

}  // namespace kvferry
