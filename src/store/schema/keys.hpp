// The store's check of page keys. keys.cpp also implements the public kvferry/keys.hpp.
#pragma once

#include <cstdint>

#include "kvferry/keys.hpp"

namespace kvferry::detail::store {

/// Throws if `page_keys` made `keys` for another page size, since they would then stand for other
/// tokens. Keys from any other source pass.
void require_page_tokens(const PageKeys& keys, std::int64_t page_tokens);

}  // namespace kvferry::detail::store
