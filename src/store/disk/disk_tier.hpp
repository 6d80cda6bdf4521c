// The tier on a local disk.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "store/disk/local_tier.hpp"

namespace kvferry::detail::store {

/// Opens a tier that keeps one file for each record, as docs/store-format.md specifies. Throws,
/// without changing the folder, if that is in use or has a newer format or another page size.
std::unique_ptr<LocalTier> open_disk_tier(const std::string& path, std::int64_t page_tokens);

}  // namespace kvferry::detail::store
