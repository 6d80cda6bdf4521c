#include "transfer/agent/mapper.hpp"

#include <system_error>
#include <utility>

#include "runtime/gpu.hpp"
#include "runtime/require.hpp"
#include "transport/ipc/process_identity.hpp"

namespace kvferry::detail {

void Mapper::start(action::MapCache request) {
  MapJob& job = jobs_.emplace_back();
  job.result.link = request.link;
  job.result.cache = request.cache;
  job.result.reader = request.reader;
  job.expected_to_work = request.reader.is_gpu() && request.exported->host == this_host();
  const bool slow = !request.exported->fd_server.empty();
  auto map = [&job, doorbell = doorbell_, request = std::move(request)] {
    const gpu::RelaxedCaptureScope scope;
    try {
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
    if (job.result.error && job.expected_to_work)
      monitor_->record_fallback("the staged path", job.result.error->what());
    found.emplace_back(std::move(job.result));
    return true;
  });
}

}  // namespace kvferry::detail
