// How the tiers describe a part, apart from its page.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/index/part.hpp"
#include "store/schema/host_pool.hpp"

namespace kvferry::detail::store {

/// A part's shape and its filled rows: all that is needed to understand its bytes.
struct PartForm {
  const PartShape* shape = nullptr;
  RowMask rows;

  static PartForm of(const Part& part) { return {.shape = part.shape, .rows = part.filled}; }
};

/// docs/store-format.md specifies the encoding.
std::string encode_form(const PartForm& form);
/// Returns nothing unless `bytes` describe a part that a store could have.
std::optional<PartForm> decode_form(Interner& interner, std::string_view bytes);

/// The bytes of a part in the pool, for a tier to write. There is room for a trailer after them.
class PartBytes {
 public:
  /// A part with unfilled rows is copied, with zeros in those: a put may be writing them, and they
  /// may hold another request's data. Call without the store's lock.
  PartBytes(const HostPool& pool, std::uint32_t slot, const PartForm& form);

  [[nodiscard]] std::span<std::byte> data() const { return data_; }

 private:
  std::vector<std::byte> copy_;
  std::span<std::byte> data_;
};

}  // namespace kvferry::detail::store
