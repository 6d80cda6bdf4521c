#include "store/schema/keys.hpp"

#include <iterator>
#include <limits>
#include <utility>

#include "runtime/serialize.hpp"
#include "store/schema/digests.hpp"
#include "store/schema/limits.hpp"

namespace kvferry {

using namespace detail;
using namespace detail::store;

namespace {

constexpr std::string_view kKeyMagic = "kvf1";
constexpr std::size_t kGeneratedKeyBytes = 40;
constexpr std::int64_t kMaxExtraBytes = 1 << 30;

}  // namespace

void PageKeys::push_back(std::string_view key) {
  require_within(std::ssize(key), 1, kMaxKeyBytes, "the length of key ", size());
  require(size() < kMaxKeys, "there are more keys than the limit of ", kMaxKeys);
  bytes_ += key;
  ends_.push_back(static_cast<std::uint32_t>(bytes_.size()));
}

// docs/store-format.md specifies these keys. They are on users' disks, and must never change.
PageKeys page_keys(std::span<const std::int64_t> tokens, std::int64_t page_tokens,
                   const KeyOptions& options) {
  using Id = std::numeric_limits<std::int32_t>;
  require_within(page_tokens, 1, kMaxPageTokens, "page_tokens");
  require_within(std::ssize(tokens) / page_tokens, 0, kMaxKeys, "the number of pages");
  for (const auto& [position, bytes] : options.extra) {
    require(position >= 0, "extra has position ", position, "; expected 0 or more");
    require_within(std::ssize(bytes), 0, kMaxExtraBytes, "the length of an extra");
  }
  const std::string prefix =
      std::string(kKeyMagic) + to_bytes(static_cast<std::uint32_t>(page_tokens));
  PageKeys keys = options.known;
  const std::int64_t start = std::ssize(keys) * page_tokens;
  require(start <= std::ssize(tokens), "known has ", keys.size(), " keys, but the tokens fill ",
          std::ssize(tokens) / page_tokens, " pages");
  std::string digest = sha256(prefix + options.salt);
  if (start > 0) {
    const std::string_view last = keys[keys.size() - 1];
    require(last.size() == kGeneratedKeyBytes && last.starts_with(prefix),
            "known has a key that page_keys did not make for pages of ", page_tokens, " tokens");
    digest = last.substr(prefix.size());
  }
  auto extra = options.extra.lower_bound(start);
  for (std::int64_t stop = start + page_tokens; stop <= std::ssize(tokens); stop += page_tokens) {
    Writer writer(digest);
    for (std::int64_t at = stop - page_tokens; at < stop; ++at) {
      const std::int64_t id = tokens[static_cast<std::size_t>(at)];
      require_within(id, Id::min(), Id::max(), "token ", at);
      writer.put(static_cast<std::int32_t>(id));
    }
    for (; extra != options.extra.end() && extra->first < stop; ++extra) {
      writer.put(extra->first);
      writer.put(extra->second);
    }
    digest = sha256(digest);
    keys.push_back(prefix + digest);
  }
  return keys;
}

void detail::store::require_page_tokens(const PageKeys& keys, std::int64_t page_tokens) {
  if (keys.size() == 0 || keys[0].size() != kGeneratedKeyBytes || !keys[0].starts_with(kKeyMagic))
    return;
  const auto key_page_tokens = Reader(keys[0].substr(kKeyMagic.size())).read<std::uint32_t>();
  require(std::cmp_equal(key_page_tokens, page_tokens), "the keys are for pages of ",
          key_page_tokens, " tokens, but the store's have ", page_tokens);
}

}  // namespace kvferry
