#include "transport/ipc/process_identity.hpp"

#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>
#include <random>

namespace kvferry::detail {
namespace {

struct LocalCaches {
  static LocalCaches& get() {
    static auto& caches = *new LocalCaches;  // Agents may outlive static destructors.
    return caches;
  }

  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<const CacheData>> by_id;
};

}  // namespace

std::uint64_t random_token() {
  std::random_device random;
  return std::uint64_t{random()} << 32U | random();
}

std::uint64_t this_process() {
  static const std::uint64_t token = random_token();
  // A forked child inherits the token, so mix in the pid.
  return (token + (static_cast<std::uint64_t>(getpid()) << 1U)) | 1U;
}

const std::string& this_host() {
  static const std::string& id = *[] {
    auto* text = new std::string;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> *text;
    return text;
  }();
  return id;
}

void add_local_cache(const CachePtr& cache) {
  LocalCaches& caches = LocalCaches::get();
  const std::scoped_lock lock(caches.mutex);
  std::erase_if(caches.by_id, [](const auto& entry) { return entry.second.expired(); });
  caches.by_id[cache->id] = cache;
}

CachePtr find_local_cache(std::uint64_t id) {
  LocalCaches& caches = LocalCaches::get();
  const std::scoped_lock lock(caches.mutex);
  const auto found = caches.by_id.find(id);
  return found == caches.by_id.end() ? nullptr : found->second.lock();
}

}  // namespace kvferry::detail
