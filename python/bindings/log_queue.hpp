#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvferry/agent.hpp"

namespace kvferry::python {

/// Carries an agent's log to a Python thread, since the agent's thread must never wait for the GIL.
class LogQueue {
 public:
  using Lines = std::vector<std::pair<LogLevel, std::string>>;

  void push(LogLevel level, std::string_view text) {
    const std::scoped_lock lock(mutex_);
    if (lines_.size() == kMostLines) {
      ++dropped_;
      return;
    }
    lines_.emplace_back(level, text);
    changed_.notify_one();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  /// Waits for lines. An empty result means that the queue is closed.
  Lines take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !lines_.empty(); });
    if (dropped_ > 0) {
      lines_.emplace_back(LogLevel::warning, std::to_string(std::exchange(dropped_, 0)) +
                                                 " lines were dropped: the log is too slow");
    }
    return std::exchange(lines_, {});
  }

 private:
  static constexpr std::size_t kMostLines = 4096;

  std::mutex mutex_;
  std::condition_variable changed_;
  Lines lines_;
  std::size_t dropped_ = 0;
  bool closed_ = false;
};

}  // namespace kvferry::python
