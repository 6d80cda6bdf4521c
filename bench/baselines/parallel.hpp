#pragma once

#include <cstddef>

#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::baselines {

/// Calls `work(start, stop)` for an equal part of [0, count) on each of kvferry's copy threads.
template <typename Work>
void in_parallel(std::size_t count, const Work& work) {
  struct Parts final : detail::ThreadPool::Batch {
    void run(std::size_t part) noexcept override {
      (*work)(count* part / parts, count * (part + 1) / parts);
    }

    const Work* work = nullptr;
    std::size_t count = 0;
    std::size_t parts = detail::ThreadPool::shared().size();
  } batch;
  batch.work = &work;
  batch.count = count;
  detail::ThreadPool::shared().run(batch, batch.parts);
}

}  // namespace kvferry::baselines
