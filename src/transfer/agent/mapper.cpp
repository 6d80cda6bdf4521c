#include "transfer/agent/mapper.hpp"

#include <system_error>
#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/require.hpp"

namespace kvferry::detail {

void Mapper::start(action::FindRoute find, bool carries_device_memory) {
  Job& job = jobs_.emplace_back();
  job.route.link = find.link;
  job.route.cache = find.cache;
  job.route.reader = find.reader;
  job.route.carries_device_memory = carries_device_memory;
  const bool slow = find.exported && !find.exported->fd_server.empty();
  auto map = [&job, doorbell = doorbell_, find = std::move(find)] {
    const gpu::RelaxedCaptureScope scope;
    try {
      if (find.exported)
        job.route.mapping = import_cache(*find.described, *find.exported, find.reader);
    } catch (const std::exception&) {
      const Error error = current_error();
      job.route.obstacle = error.what();
      job.route.transient = error.code() != ErrorCode::invalid_argument;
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

void Mapper::collect(std::vector<Event>& found) {
  jobs_.remove_if([&](Job& job) {
    if (!job.done) return false;
    found.emplace_back(std::move(job.route));
    return true;
  });
}

}  // namespace kvferry::detail
