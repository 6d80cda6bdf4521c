#include "transport/nixl/nixl_settings.hpp"

#include <cstdlib>
#include <string>

#include "kvferry/device.hpp"
#include "transport/ucx/rdma_host.hpp"

namespace kvferry::detail {
namespace {

// UCX warns of a setting for a transport that it does not use.
bool may_use_cuda_ipc() {
  if (gpu_count() == 0) return false;
  const char* chosen = std::getenv("UCX_TLS");  // NOLINT(concurrency-mt-unsafe): as UCX does.
  if (chosen == nullptr) return true;
  const bool excludes = *chosen == '^';
  const std::string list = ',' + std::string(excludes ? chosen + 1 : chosen) + ',';
  const auto has = [&](const char* name) { return list.find(name) != std::string::npos; };
  return (has(",all,") || has(",cuda,") || has(",cuda_ipc,")) != excludes;
}

}  // namespace

std::string nixl_settings(bool loopback_only, bool ipv6, Duration timeout) {
  // Several times as fast as the defaults. Not an option, because both sides must agree.
  std::string settings = "TCP_TX_SEG_SIZE=1M,TCP_RX_SEG_SIZE=1M";
  // UCX overruns a buffer if a connection's address family is not that of its TCP devices.
  settings += ipv6 ? ",TCP_AF_PRIO=inet6" : ",TCP_AF_PRIO=inet";
  // Arenas are registered explicitly, so UCX has no need to watch the process's allocations.
  settings += ",MEMTYPE_CACHE=n,RCACHE_ENABLE=n";
  // NIXL lets the variable UCX_NET_DEVICES win over a setting of that name, but this one must hold.
  // UCX takes a setting's name as a pattern, which NIXL does not recognise.
  if (loopback_only) settings += ",NET_DEVICE[S]=lo";
  for (const auto& [name, value] : keepalive_settings(timeout))
    settings += concat(',', name, '=', value);
  // By default UCX reads over CUDA IPC only where there is NVLink.
  if (may_use_cuda_ipc()) settings += ",CUDA_IPC_ENABLE_GET_ZCOPY=on";
  return settings;
}

}  // namespace kvferry::detail
