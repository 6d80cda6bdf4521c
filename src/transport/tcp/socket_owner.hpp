#pragma once

#include "transport/address.hpp"

namespace kvferry::detail {

/// Whether the socket at `client`, of a TCP connection within this host, is this user's.
bool is_own_users_socket(const Address& client);

}  // namespace kvferry::detail
