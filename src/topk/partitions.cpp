#include "topk/partitions.hpp"

#include "runtime/require.hpp"
#include "topk/domain_plan.hpp"
#include "topk/launch.hpp"

namespace kvferry {
namespace detail {
namespace {

constexpr std::int64_t kMaxPartitions = 64;
// The cluster sizes that CUDA guarantees in a strict partition and in a balanced one.
constexpr std::uint32_t kStrictCluster = 8;
constexpr std::uint32_t kBalancedCluster = 2;

}  // namespace

Partitions::OwnedEvent Partitions::make_event() {
  return {gpu::create_event().handle, [](void* event) { gpu::destroy(gpu::Event{event}); }};
}

Partitions::Partitions(const DomainOptions& options) : options_(options) {
  require_within(options.count, 2, kMaxPartitions, "the count of domains");
  require(options.min_scores >= 0, "min_scores is ", options.min_scores, "; expected 0 or more");
  require(options.gpu >= 0 && options.gpu < gpu_count(), "domains need a GPU; gpu is ", options.gpu,
          ", and this process has ", gpu_count());
  require(options.stream.handle == nullptr || !gpu::capturing(options.stream),
          "domains cannot be made during a graph capture");
  const gpu::DeviceScope scope(options.gpu);
  const topk::GpuCaps whole = topk::gpu_caps(options.gpu);
  partitions_ = gpu::partition(options.gpu, options.count, options.balanced);
  for (const gpu::Partition& partition : partitions_) {
    const std::uint32_t most = std::min(whole.clusters.medium_blocks,
                                        options.balanced ? kBalancedCluster : kStrictCluster);
    partition_caps_.push_back({.sm_count = partition.sm_count,
                               .clusters = topk::cluster_limits(partition.stream, most),
                               .shared_bytes = whole.shared_bytes,
                               .overlaps = false});
    events_.push_back(make_event());
  }
  events_.push_back(make_event());
}

bool Partitions::run(const topk::Problem& problem, Stream stream) {
  const std::vector<topk::DomainShare> shares = topk::plan_domains(
      topk::shape_of(problem), problem.next_n.value, partition_caps_, options_.min_scores);
  if (shares.empty()) return false;
  const std::scoped_lock lock(mutex_);
  // A partition's stream stays in a capture until the capture ends. Work from any other caller
  // would end up in that graph.
  const std::uint64_t capture = gpu::capture_id(stream);
  for (const gpu::Partition& partition : partitions_) {
    const std::uint64_t partition_capture = gpu::capture_id(partition.stream);
    require(partition_capture == 0 || partition_capture == capture,
            "these domains are in use by another graph capture");
  }
  const gpu::Event fork{events_.back().get()};
  gpu::record(fork, stream);
  for (std::size_t i = 0; i < shares.size(); ++i) {
    if (shares[i].rows == 0) continue;
    topk::Problem part = problem;
    part.first_row = shares[i].first_row;
    part.rows = shares[i].rows;
    const Stream partition_stream = partitions_[i].stream;
    const gpu::Event end{events_[i].get()};
    gpu::wait(partition_stream, fork);
    topk::launch(topk::choose_route(topk::shape_of(part), partition_caps_[i]), part,
                 partition_stream);
    gpu::record(end, partition_stream);
    gpu::wait(stream, end);
  }
  return true;
}

}  // namespace detail

Domains::Domains(const DomainOptions& options)
    : partitions_(std::make_shared<detail::Partitions>(options)) {}

std::vector<int> Domains::sm_counts() const {
  std::vector<int> counts;
  for (const auto& caps : partitions_->partition_caps())
    counts.push_back(static_cast<int>(caps.sm_count));
  return counts;
}

}  // namespace kvferry
