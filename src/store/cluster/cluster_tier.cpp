#include "store/cluster/cluster_tier.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "store/index/page_index.hpp"
#include "store/schema/digests.hpp"

namespace kvferry::detail::store {
namespace {

constexpr auto kFirstProbeWait = std::chrono::seconds(6);
constexpr auto kProbePeriod = std::chrono::seconds(1);
/// So that one question takes a healthy master only some milliseconds.
constexpr std::size_t kMaxNamesInAQuestion = 16384;
constexpr std::size_t kMaxDamagedNames = 4096;
// A full cluster refuses puts until its next round of eviction.
constexpr int kAttemptsIfFull = 4;
constexpr auto kPauseIfFull = std::chrono::milliseconds(15);

std::uint64_t checksum_of(const TierObject& object) {
  return xxh64({reinterpret_cast<const char*>(object.data.data()), object.data.size()},
               xxh64(object.name, 0));
}

std::byte* trailer_of(const TierObject& object) { return object.data.data() + object.data.size(); }

TierObject with_trailer(const TierObject& object) {
  return {.name = object.name, .data = {object.data.data(), object.data.size() + kTrailerBytes}};
}

bool all_answered(std::span<const TierObject> objects) {
  return std::ranges::count(objects, TierStatus::unreachable, &TierObject::status) == 0;
}

}  // namespace

ClusterTier::ClusterTier(std::shared_ptr<ObjectStore> objects, const HostPool& pool)
    : objects_(std::move(objects)) {
  const std::future<void> probed = first_probe_.get_future();
  watcher_ = std::jthread([this, memory = std::span(pool.at(0), pool.bytes())](
                              const std::stop_token& stop) { watch(stop, memory); });
  probed.wait_for(kFirstProbeWait);
}

void ClusterTier::watch(const std::stop_token& stop, std::span<std::byte> pool) {
  pthread_setname_np(pthread_self(), "kvferry-probe");
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any stopped;
  bool joined = false;
  for (bool first = true; !stop.stop_requested(); first = false) {
    joined = joined || objects_->join(pool);
    TierObject probe{.name = "kvferry-probe"};
    if (joined) find({&probe, 1}, kNever);
    if (first) first_probe_.set_value();
    stopped.wait_for(lock, stop, kProbePeriod, [] { return false; });
  }
}

void ClusterTier::find(std::span<TierObject> objects, Time deadline, Asker asker) {
  for (TierObject& object : objects) object.status = TierStatus::not_tried;
  while (!objects.empty() && Clock::now() < deadline) {
    const std::span<TierObject> asked =
        objects.first(std::min(objects.size(), kMaxNamesInAQuestion));
    health_.time(asker, [&] {
      objects_->find(asked);
      return all_answered(asked);
    });
    objects = objects.subspan(asked.size());
  }
}

void ClusterTier::read(std::span<TierObject> objects, Time deadline) {
  std::vector<TierObject> whole(objects.size());
  std::ranges::transform(objects, whole.begin(), with_trailer);
  if (Clock::now() < deadline) objects_->get(whole);
  for (std::size_t i = 0; i < objects.size(); ++i) {
    TierObject& object = objects[i];
    object.status = whole[i].status;
    if (object.status == TierStatus::ok) {
      const std::uint64_t checksum = checksum_of(object);
      if (std::memcmp(trailer_of(object), &checksum, sizeof checksum) != 0)
        object.status = TierStatus::damaged;
    }
    if (object.status != TierStatus::damaged) continue;
    const std::scoped_lock lock(mutex_);
    if (damaged_.size() == kMaxDamagedNames) damaged_.erase(damaged_.begin());
    damaged_.insert(object.name);
  }
}

bool ClusterTier::is_known_damaged(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return damaged_.contains(name);
}

void ClusterTier::write(std::span<TierObject> objects, Time deadline) {
  for (TierObject& object : objects) object.status = TierStatus::not_tried;
  if (Clock::now() >= deadline) return;
  for (TierObject& object : objects) {
    const std::uint64_t checksum = checksum_of(object);
    std::memcpy(trailer_of(object), &checksum, sizeof checksum);
  }
  for (int attempt = 1;; ++attempt) {
    put(objects, false);
    put(objects, true);
    const bool full = std::ranges::count(objects, TierStatus::full, &TierObject::status) > 0;
    if (!full || attempt == kAttemptsIfFull || Clock::now() >= deadline) return;
    std::this_thread::sleep_for(kPauseIfFull);
  }
}

/// Puts those objects that have not had their turn or found no room, and are damaged if `replace`.
void ClusterTier::put(std::span<TierObject> objects, bool replace) {
  std::vector<TierObject*> chosen;
  std::vector<TierObject> whole;
  for (TierObject& object : objects) {
    const bool is_due = object.status == TierStatus::not_tried || object.status == TierStatus::full;
    if (!is_due || is_known_damaged(object.name) != replace) continue;
    chosen.push_back(&object);
    whole.push_back(with_trailer(object));
  }
  if (chosen.empty()) return;
  objects_->put(whole, replace);
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    chosen[i]->status = whole[i].status;
    if (replace && whole[i].status == TierStatus::ok) damaged_.erase(whole[i].name);
  }
}

}  // namespace kvferry::detail::store
