#include <algorithm>
#include <type_traits>

#include "runtime/cuda/check.hpp"
#include "runtime/gpu.hpp"
#include "sparse/backend.hpp"
#include "sparse/cuda/gather.cuh"
#include "sparse/cuda/resolve.cuh"
#include "sparse/cuda/update.cuh"

namespace kvferry::detail::sparse {
namespace {

using gpu::check;

// The targets share this many blocks, but each gets a quarter of them at least.
constexpr std::uint32_t kGatherBlocks = 16;
constexpr std::uint64_t kMaxInvalidateBlocks = 1U << 16U;

// NOLINTBEGIN(*-avoid-c-arrays): shared memory is declared so.

template <typename Resolver>
__global__ void __launch_bounds__(kResolveThreads, 1)
    resolve_rows(const __grid_constant__ FetchCall fetch) {
  extern __shared__ uint4 resolver_memory[];
  Resolver(fetch, reinterpret_cast<std::byte*>(resolver_memory)).run();
}

__global__ void __launch_bounds__(kGatherThreads, 1)
    gather_rows(const __grid_constant__ FetchCall fetch, std::uint32_t blocks) {
  extern __shared__ uint4 gather_memory[];
  gather_misses(fetch, blocks, *reinterpret_cast<GatherShared*>(gather_memory));
}

// NOLINTEND(*-avoid-c-arrays)

__global__ void __launch_bounds__(kUpdateThreads)
    write_rows(const __grid_constant__ WriteCall write) {
  __shared__ std::uint32_t hot_row;
  write_through(write, hot_row);
}

__global__ void __launch_bounds__(kUpdateThreads)
    invalidate_rows(const __grid_constant__ InvalidateCall call) {
  invalidate_seats(call, gridDim.x);
}

struct Grid {
  std::uint32_t blocks;
  std::uint32_t threads;
  std::size_t shared_bytes = 0;
};

/// With `Overlap`, the kernel may start while the previous kernel still runs.
template <bool Overlap, typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream,
            const Arguments&... arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = gpu::native(stream),
                                  .attrs = &overlap,
                                  .numAttrs = Overlap ? 1 : 0};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a hot cache's kernel");
}

template <bool Overlap, bool Compact>
void fetch_on_gpu(const FetchCall& fetch, Device device, Stream stream) {
  const gpu::DeviceScope scope(device.index);
  with_resolver(
      fetch.slots, fetch.dense, Compact, [&]<typename Resolver>(std::type_identity<Resolver>) {
        launch<Overlap>(resolve_rows<Resolver>,
                        {.blocks = fetch.requests,
                         .threads = kResolveThreads,
                         .shared_bytes = Resolver::shared_bytes(fetch.slots, fetch.wanted())},
                        stream, fetch);
      });
  const std::uint32_t targets = fetch.selection.target_count;
  const std::uint32_t blocks = kGatherBlocks / std::min(targets, 4U);
  launch<Overlap>(
      gather_rows,
      {.blocks = blocks * targets, .threads = kGatherThreads, .shared_bytes = sizeof(GatherShared)},
      stream, fetch, blocks);
}

template <bool Overlap>
void write_on_gpu(const WriteCall& write, Device device, Stream stream) {
  const gpu::DeviceScope scope(device.index);
  const std::uint32_t blocks = write.requests * write.next_n.value * write.plane_count;
  launch<Overlap>(write_rows, {.blocks = blocks, .threads = kUpdateThreads}, stream, write);
}

template <bool Overlap>
void invalidate_on_gpu(const InvalidateCall& call, Device device, Stream stream) {
  const gpu::DeviceScope scope(device.index);
  const auto blocks = static_cast<std::uint32_t>(
      std::min(std::uint64_t{call.requests} * call.selection_count, kMaxInvalidateBlocks));
  launch<Overlap>(invalidate_rows, {.blocks = blocks, .threads = kUpdateThreads}, stream, call);
}

template <bool Overlap>
Backend backend(bool compact) {
  return {.fetch = compact ? fetch_on_gpu<Overlap, true> : fetch_on_gpu<Overlap, false>,
          .write = write_on_gpu<Overlap>,
          .invalidate = invalidate_on_gpu<Overlap>};
}

}  // namespace

Backend gpu_backend(int device, std::uint32_t slots, std::uint32_t wanted,
                    std::size_t shared_limit) {
  const gpu::RelaxedCaptureScope scope;
  int most = 0;
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "query GPU ", device);
  const std::size_t room = std::min(static_cast<std::size_t>(most), shared_limit);
  const std::size_t needed = CompactResolver::shared_bytes(slots, wanted);
  require(needed <= room, slots, " slots and k * next_n = ", wanted, " take ", needed,
          " B of shared memory, and this GPU has ", room, " B; make either smaller");
  const bool compact = GeneralResolver::shared_bytes(slots, wanted) > room;
  for (const bool dense : {false, true}) {
    with_resolver(slots, dense, compact, [&]<typename Resolver>(std::type_identity<Resolver>) {
      check(cudaFuncSetAttribute(resolve_rows<Resolver>,
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, most),
            "load the hot cache's kernels");
    });
  }
  check(cudaFuncSetAttribute(gather_rows, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(GatherShared)),
        "load the hot cache's kernels");
  cudaFuncAttributes built{};
  check(cudaFuncGetAttributes(&built, write_rows), "load the hot cache's kernels");
  return built.ptxVersion >= 90 ? backend<true>(compact) : backend<false>(compact);
}

}  // namespace kvferry::detail::sparse
