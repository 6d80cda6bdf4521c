// Baselines within one process. GPU work goes on the default stream of GPU 0.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "kvferry/cache.hpp"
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

}  // namespace kvferry::baselines
