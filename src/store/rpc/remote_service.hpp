#pragma once

#include <memory>
#include <string>

#include "runtime/clock.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// The directory of the server at `address`. Once a call has lost it or timed out, all fail.
std::unique_ptr<StoreService> connect_service(const std::string& address, Duration timeout);

}  // namespace kvferry::detail::store
