#pragma once

#include <string>

#include "runtime/clock.hpp"

namespace kvferry::detail {

/// The settings for the UCX inside NIXL, in the form of NIXL's parameter `engine_config`.
std::string nixl_settings(bool loopback_only, bool ipv6, Duration timeout);

}  // namespace kvferry::detail
