#pragma once

#include "transport/tcp/socket.hpp"

namespace kvferry::detail {

/// Throws `mismatch` unless the other end of `socket` is on this host, and belongs to this
/// process's user.
void require_own_user(const Socket& socket);

}  // namespace kvferry::detail
