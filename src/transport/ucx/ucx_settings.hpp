#pragma once

#include <vector>

namespace kvferry::detail {

struct UcxSetting {
  const char* name;
  const char* value;
};

/// What kvferry asks of any UCX, its own or NIXL's.
std::vector<UcxSetting> ucx_settings(bool loopback_only, bool ipv6, bool tcp_only = false);

}  // namespace kvferry::detail
