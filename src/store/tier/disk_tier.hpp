#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "store/tier/tier.hpp"

namespace kvferry::detail::store {

/// A file for each record, in the format of docs/store-format.md. A folder that is in use, or of
/// another format or page size, is refused before anything in it is touched.
std::unique_ptr<Tier> open_disk_tier(const std::string& path, std::int64_t page_tokens);

}  // namespace kvferry::detail::store
