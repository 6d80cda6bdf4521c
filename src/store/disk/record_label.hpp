// A record's label says which part of which page the record holds. After a restart, the index is
// rebuilt from the labels alone.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "store/index/page.hpp"
#include "store/tier/part_form.hpp"

namespace kvferry::detail::store {

/// The fields of a label, as views into it. docs/store-format.md specifies their order.
struct RecordLabel {
  std::string_view model;
  std::string_view key;
  std::uint32_t position = 0;
  std::uint64_t parent_hash = 0;
  std::string_view form;  ///< For `decode_form`.
};

/// Reads only members of `page` that never change, so it needs no lock.
std::string label_of(const Page& page, const PartForm& form);
/// Returns nothing if the label is not valid.
std::optional<RecordLabel> parse_label(std::string_view label);

}  // namespace kvferry::detail::store
