// What the store's tests share.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "kvferry/store.hpp"
#include "support/rank.hpp"

namespace kvferry::test {

constexpr std::int64_t kPageTokens = 8;
/// Of a rank of the default shape.
constexpr std::int64_t kPageBytes = 1024;

/// Each request has keys of its own.
inline PageKeys keys_of(std::uint64_t request, std::int64_t pages) {
  PageKeys keys;
  for (std::int64_t page = 0; page < pages; ++page) {
    keys.push_back(std::to_string(request) + "/" + std::to_string(page));
  }
  return keys;
}

inline Request pages_of(std::uint64_t request, std::int64_t pages) {
  return {.tokens = range(0, pages * kPageTokens), .content = request};
}

inline Stats put(Store& store, Rank& rank, std::uint64_t request, std::int64_t pages) {
  const Handle handle = store.put(rank.hold(pages_of(request, pages)), keys_of(request, pages));
  handle.wait();
  return handle.stats();
}

/// Restores as many pages of the request as there are, and returns that number; -1 if any byte of
/// the rank is then wrong.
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
