#include "kvferry/topk.hpp"

#include "runtime/gpu.hpp"
#include "runtime/require.hpp"
#include "topk/cpu/select.hpp"
#include "topk/launch.hpp"
#include "topk/partitions.hpp"

namespace kvferry {

void topk(const Scores& scores, std::int64_t k, std::int32_t* out, const TopkOptions& options) {
  using namespace detail;
  using namespace detail::topk;
  const Problem problem = Problem::of(scores, k, out, options);
  Partitions* partitions = options.domains == nullptr ? nullptr : &Partitions::of(*options.domains);
  if (partitions != nullptr) {
    const Device domains_gpu = Device::gpu(partitions->gpu());
    require(scores.device == domains_gpu, "the domains are of ", domains_gpu, ", but scores is on ",
            scores.device);
  }
  if (problem.rows == 0) return;
  if (!scores.device.is_gpu()) {
    select_on_cpu(problem, best_loops());
    return;
  }
  const gpu::DeviceScope scope(scores.device.index);
  if (partitions != nullptr && partitions->run(problem, options.stream)) return;
  launch(choose_route(shape_of(problem), gpu_caps(scores.device.index)), problem, options.stream);
}

}  // namespace kvferry
