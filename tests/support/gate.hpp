// Lets a test make a tier hang, with no sleeps.
#pragma once

#include <condition_variable>
#include <mutex>

namespace kvferry::test {

class Gate {
 public:
  /// Blocks while the gate is shut.
  void pass() {
    std::unique_lock lock(mutex_);
    ++waiting_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return !shut_; });
    --waiting_;
  }

  void shut() { set(true); }
  void open() { set(false); }

  /// Returns once a thread is blocked at the shut gate.
  void await_caller() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return waiting_ > 0; });
  }

 private:
  void set(bool shut) {
    const std::scoped_lock lock(mutex_);
    shut_ = shut;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool shut_ = false;
  int waiting_ = 0;
};

}  // namespace kvferry::test
