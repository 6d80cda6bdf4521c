#pragma once

#include <cstddef>

#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::baselines {

/// Calls `work(start, stop)` for an equal part of [0, count) on each of kvferry's copy threads.
template <typename Work>
void in_parallel(std::size_t count, const Work& work) {
  const std::size_t parts = detail::ThreadPool::shared().size();
  detail::for_each_task(
      parts, [&](std::size_t part) { work(count * part / parts, count * (part + 1) / parts); });
}

}  // namespace kvferry::baselines
