#include "baselines/local.hpp"

#include <algorithm>
#include <cstring>

#include "baselines/parallel.hpp"
#include "layout/plan.hpp"
#include "runtime/clock.hpp"
#include "runtime/gpu.hpp"

namespace kvferry::baselines {

void plain_copy(const Buffer& to, const Buffer& from, std::size_t bytes) {
  require(bytes <= std::min(to.size(), from.size()), "the buffers are too small");
  if (to.memory().kind == Memory::Kind::device || from.memory().kind == Memory::Kind::device) {
    gpu::copy_async(to.data(), from.data(), bytes, {});
  } else {
    std::memcpy(to.data(), from.data(), bytes);
  }
}

void threaded_memcpy(const Buffer& to, const Buffer& from, std::size_t bytes) {
  require(bytes <= std::min(to.size(), from.size()), "the buffers are too small");
  in_parallel(bytes, [&](std::size_t start, std::size_t stop) {
    std::memcpy(to.data() + start, from.data() + start, stop - start);
  });
}

double gpu_seconds(const std::function<void()>& enqueue, Stream stream) {
  static const gpu::Event start = gpu::create_event(true);
  static const gpu::Event stop = gpu::create_event(true);
  gpu::record(start, stream);
  enqueue();
  gpu::record(stop, stream);
  gpu::synchronize(stop);
  return gpu::seconds_between(start, stop);
}

double planning_seconds(const std::vector<Span>& sources, const Span& destination) {
  const Time start = Clock::now();
  const std::vector<SpanPtr> from = Access::data(sources);
  const SpanData& to = *Access::data(destination);
  Plan::copy(from, elect_local(from, to), to);
  return seconds(Clock::now() - start);
}

}  // namespace kvferry::baselines
