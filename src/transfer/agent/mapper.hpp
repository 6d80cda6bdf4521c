#pragma once

#include <atomic>
#include <list>
#include <thread>
#include <vector>

#include "runtime/os/doorbell.hpp"
#include "transfer/agent/monitor.hpp"
#include "transfer/protocol/events.hpp"

namespace kvferry::detail {

/// Performs MapCache actions. Mapping virtual-memory segments is slow and blocks on the exporting
/// process, so such a job gets its own thread, and heartbeats go on meanwhile.
class Mapper {
 public:
  Mapper(Doorbell& doorbell, Monitor& monitor) : doorbell_(&doorbell), monitor_(&monitor) {}

  void start(action::MapCache request);
  /// Appends a MapEnded event for each job that has finished.
  void collect(std::vector<ProtocolEvent>& found);

 private:
  struct MapJob {
    event::MapEnded result;
    bool expected_to_work = false;  ///< A failure is then logged.
    std::atomic<bool> done{false};
    std::jthread thread;
  };

  Doorbell* doorbell_;
  Monitor* monitor_;
  std::list<MapJob> jobs_;
};

}  // namespace kvferry::detail
