// What becomes of a transport in a forked child.
#pragma once

#include <memory>

#include "transport/address.hpp"

namespace kvferry::detail {

/// While the result lives, a forked child closes its copies of the sockets that have `address` at
/// either end. It would otherwise hide its parent's death from peers, and keep the port.
[[nodiscard]] std::shared_ptr<void> withhold_from_children(const Address& address);

/// Throws in a process that was forked while a transport was open: UCX has lost its thread there.
void require_unforked();

}  // namespace kvferry::detail
