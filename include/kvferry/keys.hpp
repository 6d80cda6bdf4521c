// The keys by which a store finds a request's pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/export.hpp"

namespace kvferry {

/// A request's keys, by page position from 0. Each key is 1 to 256 opaque bytes, and stands for the
/// tokens of its page and of all earlier pages.
class KVFERRY_API PageKeys {
 public:
  void push_back(std::string_view key);

  [[nodiscard]] std::size_t size() const { return ends_.size(); }
  [[nodiscard]] std::string_view operator[](std::size_t page) const {
    const std::size_t start = page == 0 ? 0 : ends_[page - 1];
    return std::string_view(bytes_).substr(start, ends_[page] - start);
  }

 private:
  std::string bytes_;
  std::vector<std::uint32_t> ends_;
};

struct KeyOptions {
  std::string salt{};  ///< Keeps tenants or adapters apart.
  /// Inputs that token ids do not capture, such as an image's digest, by their first token's
  /// position.
  std::map<std::int64_t, std::string> extra{};
  /// The keys of the first pages, from an earlier call. Those pages are not hashed again.
  PageKeys known{};
};

/// Makes a key for each whole page of `tokens`. The keys are the same in every release. Token ids
/// must fit 32 signed bits.
KVFERRY_API PageKeys page_keys(std::span<const std::int64_t> tokens, std::int64_t page_tokens,
                               const KeyOptions& options = {});

}  // namespace kvferry
