#include "transfer/agent/mapper.hpp"

#include <system_error>
#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {

void Mapper::start(action::MapCache request, bool carries_device_memory) {
  MapJob& job = jobs_.emplace_back();
  job.result.link = request.link;
  job.result.cache = request.cache;
  job.result.reader = request.reader;
  job.result.carries_device_memory = carries_device_memory;
  const bool slow = request.exported && !request.exported->fd_server.empty();
  auto map = [&job, doorbell = doorbell_, request = std::move(request)] {
    const gpu::RelaxedCaptureScope scope;
    try {
      if (request.exported)
        job.result.mapping = import_cache(*request.described, *request.exported, request.reader);
    } catch (const std::exception&) {
      job.result.error = current_error();
    }
    job.done = true;
    doorbell->ring();
  };
  if (!slow) {
    map();
    return;
  }
  try {
    job.thread = std::jthread(map);
  } catch (const std::system_error&) {
    map();
  }
}

void Mapper::collect(std::vector<ProtocolEvent>& found) {
  jobs_.remove_if([&](MapJob& job) {
    if (!job.done) return false;
    found.emplace_back(std::move(job.result));
    return true;
  });
}

}  // namespace kvferry::detail
