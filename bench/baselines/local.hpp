// Baselines within one process. GPU work goes on the default stream of GPU 0.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "kvferry/cache.hpp"
#include "kvferry/topk.hpp"
#include "runtime/buffer.hpp"

namespace kvferry::baselines {

using namespace detail;

/// One memcpy, or one cudaMemcpyAsync.
void plain_copy(const Buffer& to, const Buffer& from, std::size_t bytes);
/// One memcpy on each of the threads that kvferry copies with.
void threaded_memcpy(const Buffer& to, const Buffer& from, std::size_t bytes);

/// The time between two events around what `enqueue` puts on the stream.
double gpu_seconds(const std::function<void()>& enqueue, Stream stream);
/// The time of a copy's host work before its launch: validation, election and planning.
double planning_seconds(const std::vector<Span>& sources, const Span& destination);

/// A top-k of float32 rows on GPU 0. Like `read_floor`, it starts only after the previous kernel
/// has ended.
void topk_without_overlap(const Scores& scores, std::int64_t k, std::int32_t* out, Stream stream);

}  // namespace kvferry::baselines
