#include "transport/ucx/rdma_host.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <sstream>
#include <string_view>

#include "runtime/os/unique_fd.hpp"

namespace kvferry::detail {
namespace {

constexpr std::uint64_t kUcxPoolBytes = 512U << 20U;
constexpr std::array<std::string_view, 9> kOtherTransports{"tcp",  "sm",  "shm",  "mm",   "posix",
                                                           "sysv", "cma", "knem", "xpmem"};

}  // namespace

bool host_has_rdma_card() {
  std::error_code absent;
  return !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent;
}

std::size_t count_open_rdma_cards() {
  std::error_code closed;
  std::size_t count = 0;
  for (const auto& descriptor : std::filesystem::directory_iterator("/proc/self/fd", closed))
    count += std::filesystem::read_symlink(descriptor, closed)
                     .string()
                     .starts_with("/dev/infiniband/uverbs")
                 ? 1U
                 : 0U;
  return count;
}

// Locking pages that are never touched costs nothing, and meets the same checks as a registration.
void require_lockable_memory(std::uint64_t arena_bytes) {
  const std::uint64_t bytes = kUcxPoolBytes + arena_bytes;
  void* memory =
      mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require_system(memory != MAP_FAILED, "reserve ", bytes, " B of addresses for RDMA");
  const bool locked = mlock2(memory, bytes, MLOCK_ONFAULT) == 0;
  munmap(memory, bytes);
  if (!locked) {
    fail(ErrorCode::system, "RDMA needs to lock ", bytes >> 20U,
         " MiB of memory, which is over the limit; set `ulimit -l unlimited`");
  }
}

std::string rdma_transports(const char* chosen) {
  const std::string list = chosen == nullptr ? "all" : chosen;
  if (list.starts_with('^')) return list + ",tcp,sm";
  std::string kept;
  std::istringstream names(list);
  for (std::string name; std::getline(names, name, ',');) {
    if (name == "all") return "^tcp,sm";
    const std::string_view plain = std::string_view(name).substr(name.starts_with('\\') ? 1 : 0);
    if (std::ranges::find(kOtherTransports, plain.substr(0, plain.find(':'))) ==
        kOtherTransports.end())
      kept += (kept.empty() ? "" : ",") + name;
  }
  if (kept.empty()) fail(ErrorCode::system, "UCX_TLS is '", list, "', which has no RDMA transport");
  return kept;
}

std::vector<UcxSetting> keepalive_settings(Duration timeout) {
  const std::string limit = concat(std::max(30L, std::lround(2 * seconds(timeout))), 's');
  return {{.name = "UD_VERBS_TIMEOUT", .value = limit},
          {.name = "UD_MLX5_TIMEOUT", .value = limit},
          // UCX would warn of the settings for a transport that this host lacks.
          {.name = "WARN_INVALID_CONFIG", .value = "n"}};
}

}  // namespace kvferry::detail
