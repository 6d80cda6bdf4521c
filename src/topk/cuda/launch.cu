#include "topk/launch.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "runtime/cuda/check.hpp"
#include "runtime/gpu.hpp"
#include "topk/cuda/kernel.cuh"

namespace kvferry::detail::topk {
namespace {

using gpu::check;
using Kind = KernelRoute::Kind;
using Kernel = void (*)(KernelArgs);

struct Variant {
  Kind kind;
  std::uint32_t threads;
  std::array<Kernel, 3> by_type;
};

template <Kind Which, std::uint32_t Threads>
Variant variant() {
  return {.kind = Which,
          .threads = Threads,
          .by_type = {select_rows<Float32, Threads, Which>,
                      select_rows<HalfFormat<ScoreType::bfloat16>, Threads, Which>,
                      select_rows<HalfFormat<ScoreType::float16>, Threads, Which>}};
}

const auto& variants() {
  static const std::array all{variant<Kind::registers, 256>(),  variant<Kind::registers, 512>(),
                              variant<Kind::registers, 1024>(), variant<Kind::stream, 512>(),
                              variant<Kind::stream, 1024>(),    variant<Kind::cluster, 512>(),
                              variant<Kind::cluster, 1024>()};
  return all;
}

Kernel kernel_of(const KernelRoute& route, ScoreType type) {
  const auto* found = std::ranges::find_if(variants(), [&](const Variant& each) {
    return each.kind == route.kind && each.threads == route.threads;
  });
  return found->by_type.at(static_cast<std::size_t>(type));
}

cudaLaunchConfig_t configure(const KernelRoute& route, const ProblemShape& shape, Stream stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = shape.rows * route.cluster;
  config.blockDim = route.threads;
  config.dynamicSmemBytes = shared_bytes(route, shape);
  config.stream = gpu::native(stream);
  return config;
}

std::uint32_t attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "query GPU ", device);
  return static_cast<std::uint32_t>(value);
}

/// Asks for each type's kernel, since they differ in registers.
std::uint32_t largest_cluster(std::uint32_t threads, Stream stream, std::uint32_t most) {
  const KernelRoute route{.kind = Kind::cluster, .threads = threads, .cluster = most};
  const cudaLaunchConfig_t config = configure(route, {.rows = 1, .k = kMaxTopk}, stream);
  for (const ScoreType type : {ScoreType::float32, ScoreType::bfloat16, ScoreType::float16}) {
    int size = 0;
    check(cudaOccupancyMaxPotentialClusterSize(&size, kernel_of(route, type), &config),
          "tell the largest cluster");
    most = std::clamp(static_cast<std::uint32_t>(size), 1U, most);
  }
  return most;
}

GpuCaps prepare(int device) {
  const gpu::RelaxedCaptureScope scope;
  GpuCaps caps{.sm_count = attribute(cudaDevAttrMultiProcessorCount, device),
               .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
  // PTX built for an older GPU may be running on this one, and such code has no clusters.
  cudaFuncAttributes built{};
  check(cudaFuncGetAttributes(&built, variants().front().by_type[0]), "load the top-k kernels");
  const bool clusters = attribute(cudaDevAttrClusterLaunch, device) != 0 && built.ptxVersion >= 90;
  for (const Variant& each : variants()) {
    for (const Kernel kernel : each.by_type) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(caps.shared_bytes)),
            "load the top-k kernels");
      if (!clusters || each.kind != Kind::cluster) continue;
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allow large clusters");
    }
  }
  caps.overlaps = built.ptxVersion >= 90;
  if (clusters) caps.clusters = cluster_limits({}, kLargestCluster);
  return caps;
}

}  // namespace

GpuCaps gpu_caps(int device) {
  static std::mutex mutex;
  static auto& known = *new std::map<int, GpuCaps>;  // Calls may outlive static destructors.
  const std::scoped_lock lock(mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second : known[device] = prepare(device);
}

ClusterLimits cluster_limits(Stream stream, std::uint32_t most) {
  if (most == 1) return {};
  return {.medium_blocks = largest_cluster(kMediumBlock, stream, most),
          .large_blocks = largest_cluster(kLargeBlock, stream, most)};
}

void launch(const KernelRoute& route, const Problem& problem, Stream stream) {
  cudaLaunchConfig_t config = configure(route, shape_of(problem), stream);
  std::array<cudaLaunchAttribute, 2> attributes{};
  config.attrs = attributes.data();
  if (route.kind == Kind::cluster) {
    cudaLaunchAttribute& cluster = attributes.at(config.numAttrs++);
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {.x = route.cluster, .y = 1, .z = 1};
  }
  if (route.overlap) {
    cudaLaunchAttribute& overlap = attributes.at(config.numAttrs++);
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  const bool samples = route.kind != Kind::registers;
  const KernelArgs arguments{problem,
                             samples ? longest_for_small_sample(route.threads, problem.k) : 0};
  check(cudaLaunchKernelEx(&config, kernel_of(route, problem.type), arguments),
        "launch the top-k kernel");
}

}  // namespace kvferry::detail::topk
