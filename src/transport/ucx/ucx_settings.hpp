#pragma once

#include <vector>

namespace kvferry::detail {

struct UcxSetting {
  const char* name;
  const char* value;
};

/// The settings that kvferry applies both to its own UCX and to the one inside NIXL.
std::vector<UcxSetting> ucx_settings(bool loopback_only, bool ipv6, bool tcp_only = false);

}  // namespace kvferry::detail
