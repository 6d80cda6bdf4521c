#include "transport/ucx/ucx_settings.hpp"

#include <cstdlib>
#include <string>

#include "kvferry/device.hpp"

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

std::vector<UcxSetting> ucx_settings(bool loopback_only, bool ipv6, bool tcp_only) {
  std::vector<UcxSetting> settings = {
      // Several times as fast as the defaults. Not an option, because both sides must agree.
      {.name = "TCP_TX_SEG_SIZE", .value = "1M"},
      {.name = "TCP_RX_SEG_SIZE", .value = "1M"},
      // UCX overruns a buffer if a connection's address family is not that of its TCP devices.
      {.name = "TCP_AF_PRIO", .value = ipv6 ? "inet6" : "inet"},
      // Arenas are registered explicitly, so UCX has no need to watch the process's allocations.
      {.name = "MEMTYPE_CACHE", .value = "n"},
      {.name = "RCACHE_ENABLE", .value = "n"}};
  if (loopback_only) settings.push_back({.name = "NET_DEVICES", .value = "lo"});
  if (tcp_only) {
    settings.push_back({.name = "TLS", .value = "tcp"});
  } else if (may_use_cuda_ipc()) {
    // By default UCX reads over CUDA IPC only where there is NVLink.
    settings.push_back({.name = "CUDA_IPC_ENABLE_GET_ZCOPY", .value = "on"});
  }
  return settings;
}

}  // namespace kvferry::detail
