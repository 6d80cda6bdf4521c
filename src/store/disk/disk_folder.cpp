#include "store/disk/disk_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstdio>
#include <filesystem>
#include <sstream>

#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail::store {
namespace {

constexpr const char* kFormatFile = "kvferry-format";
constexpr const char* kNewFormatFile = "kvferry-format.new";

/// Returns the folder's version.
std::int64_t check_format(int file, const std::string& path, std::int64_t page_tokens) {
  std::string text(256, '\0');
  const ssize_t size = read(file, text.data(), text.size());
  require_system(size >= 0, "read ", kFormatFile, " in '", path, "'");
  text.resize(static_cast<std::size_t>(size));
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::istringstream words(text);
  const auto field = [&](const char* name) {
    std::string word;
    std::int64_t value = 0;
    words >> word >> value;
    require(word == name && value > 0, "the file ", kFormatFile, " in '", path,
            "' does not state its ", name,
            "; expected the lines 'version N' and 'page_tokens N', or an empty folder");
    return value;
  };
  const std::int64_t version = field("version");
  require(version <= kDiskVersion, "the folder '", path, "' has format version ", version,
          ", but this kvferry reads up to ", kDiskVersion, "; upgrade, or use another folder");
  const std::int64_t folder_page_tokens = field("page_tokens");
  require(folder_page_tokens == page_tokens, "the folder '", path, "' has pages of ",
          folder_page_tokens, " tokens, but page_tokens is ", page_tokens);
  return version;
}

void write_format(int folder, const std::string& path, std::int64_t page_tokens) {
  const std::string text = concat("version ", kDiskVersion, "\npage_tokens ", page_tokens, "\n");
  const UniqueFd file(
      openat(folder, kNewFormatFile, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600));
  require_system(file.valid() && write(file.get(), text.data(), text.size()) == std::ssize(text) &&
                     fsync(file.get()) == 0 &&
                     renameat(folder, kNewFormatFile, folder, kFormatFile) == 0,
                 "write in the folder '", path, "'");
}

int open_folder(const std::string& path) {
  require(path.find('\0') == std::string::npos, "disk_path has a NUL");
  std::error_code error;
  if (std::filesystem::create_directories(path, error)) chmod(path.c_str(), 0700);
  const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder >= 0) return folder;
  const std::error_code cause = error ? error : std::error_code(errno, std::generic_category());
  fail(ErrorCode::invalid_argument, "disk_path is '", path,
       "', which cannot be used as a folder: ", cause.message());
}

}  // namespace

DiskFolder::DiskFolder(const std::string& path, std::int64_t page_tokens)
    : folder_([&] { return open_folder(path); }) {
  // Lock the folder itself. A lock file would change a folder that may yet be refused.
  const bool locked = flock(get(), LOCK_EX | LOCK_NB) == 0;
  require(locked || errno != EWOULDBLOCK, "the folder '", path, "' is in use by another store");
  require_system(locked, "lock the folder '", path, "'");
  const UniqueFd file(openat(get(), kFormatFile, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  require_system(file.valid() || errno == ENOENT, "open ", kFormatFile, " in '", path, "'");
  // An older folder gets the new version, or an older release would erase new records as corrupt.
  if (!file.valid() || check_format(file.get(), path, page_tokens) < kDiskVersion)
    write_format(get(), path, page_tokens);
}

// Unlock explicitly: a child that has just been forked may not have closed its descriptor yet.
DiskFolder::~DiskFolder() { flock(get(), LOCK_UN); }

}  // namespace kvferry::detail::store
