#pragma once

#include <atomic>
#include <list>
#include <thread>
#include <vector>

#include "runtime/os/doorbell.hpp"
#include "transfer/protocol/events.hpp"

namespace kvferry::detail {

/// Answers FindRoute. Segments take long to map and need their owner's help, so that happens on
/// other threads, and heartbeats go on meanwhile.
class Mapper {
 public:
  explicit Mapper(Doorbell& doorbell) : doorbell_(&doorbell) {}

  void start(action::FindRoute find, bool carries_device_memory);
  void collect(std::vector<Event>& found);

 private:
  struct Job {
    event::RouteFound route;
    std::atomic<bool> done{false};
    std::jthread thread;
  };

  Doorbell* doorbell_;
  std::list<Job> jobs_;
};

}  // namespace kvferry::detail
