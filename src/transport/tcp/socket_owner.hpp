#pragma once

#include "transport/address.hpp"

namespace kvferry::detail {

/// For a TCP connection within this host: whether this process's user owns the socket at `client`.
bool is_own_users_socket(const Address& client);

}  // namespace kvferry::detail
