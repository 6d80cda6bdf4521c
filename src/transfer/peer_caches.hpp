#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "transfer/routes.hpp"

namespace kvferry::detail {

/// What a receiver has learnt, once, of the caches behind one link, and the mappings that it holds.
class PeerCaches {
 public:
  void learn(message::Describe describe);
  void forget(std::uint64_t cache) { caches_.erase(cache); }
  void remember(event::RouteFound route);

  /// The offer as a source for a cache on `reader`. Returns nothing while the route is unknown,
  /// and then asks for it, once. Throws if the offer is malformed.
  std::optional<Source> open(LinkId link, const message::Offer& offer, Device reader,
                             Ground& ground);

 private:
  struct Known {
    CachePtr described;
    std::shared_ptr<const Export> exported;
    std::vector<Device> asked;
    std::vector<event::RouteFound> routes;
  };

  std::map<std::uint64_t, Known> caches_;
};

}  // namespace kvferry::detail
