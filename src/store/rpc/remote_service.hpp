// The client's side of the socket: a StoreService whose calls go to a StoreServer.
#pragma once

#include <memory>
#include <string>

#include "runtime/clock.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// Connects to the server at `address`. `timeout` limits each call. Once a call has timed out or
/// lost the server, all later calls fail too.
std::unique_ptr<StoreService> connect_service(const std::string& address, Duration timeout);

}  // namespace kvferry::detail::store
