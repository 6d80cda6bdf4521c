// The names of the cluster's objects, which docs/store-format.md specifies. Pure.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "store/tier/part_form.hpp"

namespace kvferry::detail::store {

/// The start of the names of all of a model's objects.
std::string model_prefix(const std::string& model, std::int64_t page_tokens);
/// A part's name is its page's prefix and then its form's digest.
std::string page_prefix(const std::string& model_prefix, std::size_t position,
                        std::string_view key);
std::string form_digest(const PartForm& form);
std::string catalog_entry_name(const std::string& model_prefix, std::size_t number);

}  // namespace kvferry::detail::store
