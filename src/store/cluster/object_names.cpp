#include "store/cluster/object_names.hpp"

#include "runtime/serialize.hpp"
#include "store/schema/digests.hpp"

namespace kvferry::detail::store {
namespace {

/// The first 128 bits of the SHA-256, in hex.
std::string short_digest(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const char byte : sha256(bytes).substr(0, 16)) {
    hex += kDigits[static_cast<std::uint8_t>(byte) >> 4U];
    hex += kDigits[static_cast<std::uint8_t>(byte) & 15U];
  }
  return hex;
}

}  // namespace

std::string model_prefix(const std::string& model, std::int64_t page_tokens) {
  return "kvferry-1/" + short_digest(to_bytes(static_cast<std::uint32_t>(page_tokens)) + model) +
         "/";
}

std::string page_prefix(const std::string& model_prefix, std::size_t position,
                        std::string_view key) {
  return model_prefix + short_digest(to_bytes(static_cast<std::uint32_t>(position)).append(key)) +
         "-";
}

std::string form_digest(const PartForm& form) { return short_digest(encode_form(form)); }

std::string catalog_entry_name(const std::string& model_prefix, std::size_t number) {
  return model_prefix + "forms-" + std::to_string(number);
}

}  // namespace kvferry::detail::store
