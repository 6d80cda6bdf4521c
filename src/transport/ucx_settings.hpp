#pragma once

#include <vector>

namespace kvferry::detail {

struct UcxSetting {
  const char* name;
  const char* value;
};

/// What kvferry asks of any UCX, its own or NIXL's.
inline std::vector<UcxSetting> ucx_settings(bool loopback_only, bool ipv6) {
  std::vector<UcxSetting> settings = {
      // Several times as fast as the defaults, and fixed because both sides must agree.
      {.name = "TCP_TX_SEG_SIZE", .value = "1M"},
      {.name = "TCP_RX_SEG_SIZE", .value = "1M"},
      // UCX overruns a buffer if a connection's address family is not that of its TCP devices.
      {.name = "TCP_AF_PRIO", .value = ipv6 ? "inet6" : "inet"},
      // Arenas are registered explicitly, so UCX has no need to watch the process's allocations.
      {.name = "MEMTYPE_CACHE", .value = "n"},
      {.name = "RCACHE_ENABLE", .value = "n"}};
  if (loopback_only) settings.push_back({.name = "NET_DEVICES", .value = "lo"});
  return settings;
}

}  // namespace kvferry::detail
