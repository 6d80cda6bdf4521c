#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "transfer/protocol/routes.hpp"

namespace kvferry::detail {

/// What a receiver has learnt, once, of the caches behind one link, and the mappings that it holds.
class PeerCaches {
 public:
  void learn(message::Describe describe);
  void forget(std::uint64_t cache) { caches_.erase(cache); }
  void remember(event::MapEnded route, Time now);

  /// The offer as a source for `receive`. Returns nothing while the route is unknown,
  /// and then asks for it, once; after a transient obstacle, again a while later.
  /// Throws if the offer is malformed.
  std::optional<Source> open(LinkId link, const message::Offer& offer,
                             const event::Receive& receive, ProtocolState& state);

 private:
  /// How one reader gets at a cache.
  struct ReaderMapping {
    Device reader;
    std::optional<event::MapEnded> route{};
    Time expires = kNever;
  };

  struct PeerCache {
    CachePtr described;
    std::shared_ptr<const CacheExport> exported;
    std::vector<ReaderMapping> approaches;
  };

  std::map<std::uint64_t, PeerCache> caches_;
};

}  // namespace kvferry::detail
