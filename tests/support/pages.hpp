// Helpers for the store's tests: numbered requests, and puts and restores that check their bytes.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>

#include "kvferry/store.hpp"
#include "support/rank.hpp"

namespace kvferry::test {

constexpr std::int64_t kPageTokens = 8;
/// The size of one page of a rank with the default RankShape.
constexpr std::int64_t kPageBytes = 1024;

/// Keys for the first `pages` pages of a request. No two requests share a key.
inline PageKeys keys_of(std::uint64_t request, std::int64_t pages) {
  PageKeys keys;
  for (std::int64_t page = 0; page < pages; ++page) {
    keys.push_back(std::to_string(request) + "/" + std::to_string(page));
  }
  return keys;
}

/// The tokens and content of the first `pages` pages of a request.
inline Request pages_of(std::uint64_t request, std::int64_t pages) {
  return {.tokens = range(0, pages * kPageTokens), .content = request};
}

/// Puts the first `pages` pages of a request, and waits for the put.
inline Stats put(Store& store, Rank& rank, std::uint64_t request, std::int64_t pages) {
  const Handle handle = store.put(rank.hold(pages_of(request, pages)), keys_of(request, pages));
  handle.wait();
  return handle.stats();
}

/// Puts each span in turn, and returns the bytes that were written.
inline std::uint64_t put_all(Store& store, std::span<const Span> spans, const PageKeys& keys) {
  std::uint64_t written = 0;
  for (const Span& span : spans) {
    const Handle handle = store.put(span, keys);
    handle.wait();
    written += handle.stats().bytes;
  }
  return written;
}

/// Restores as many of the request's first `pages` pages as the store has. Returns their number, or
/// -1 if any byte of the rank is then wrong.
inline std::int64_t restore(Store& store, Rank& rank, std::uint64_t request, std::int64_t pages) {
  const Hit hit = store.lookup(rank.cache().spec(), keys_of(request, pages));
  const std::int64_t found = hit.tokens / kPageTokens;
  if (found > 0) store.restore(hit, rank.expect(pages_of(request, found))).wait();
  store.release(hit);
  return rank.difference().empty() ? found : -1;
}

class TemporaryFolder {
 public:
  TemporaryFolder() { path_ = mkdtemp(path_.data()); }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  TemporaryFolder(TemporaryFolder&&) = delete;
  TemporaryFolder& operator=(TemporaryFolder&&) = delete;

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "kvferry-XXXXXX";
};

}  // namespace kvferry::test
