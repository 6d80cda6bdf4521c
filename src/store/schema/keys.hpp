#pragma once

#include <cstdint>

#include "kvferry/keys.hpp"

namespace kvferry::detail::store {

/// Throws if `page_keys` made them for another page size: they would name other tokens.
void require_page_tokens(const PageKeys& keys, std::int64_t page_tokens);

}  // namespace kvferry::detail::store
