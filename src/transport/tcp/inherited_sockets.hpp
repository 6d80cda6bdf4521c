// Keeps a forked child from holding on to a transport's sockets.
#pragma once

#include <memory>

#include "transport/address.hpp"

namespace kvferry::detail {

/// While the returned guard lives, a forked child closes its copies of the sockets that have
/// `address` at either end. Otherwise the child would keep the port bound, and hide its parent's
/// death from peers.
[[nodiscard]] std::shared_ptr<void> close_in_forked_children(const Address& address);

/// Throws in a process that was forked while a transport was open, because UCX's thread does not
/// survive a fork.
void require_unforked();

}  // namespace kvferry::detail
