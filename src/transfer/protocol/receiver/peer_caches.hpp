#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "transfer/protocol/path_choice.hpp"
#include "transfer/protocol/protocol_state.hpp"

namespace kvferry::detail {

/// The caches that the sender on one link has described, and the receiver's mappings of them.
class PeerCaches {
 public:
  /// Throws if the description is malformed or repeated.
  void add(message::Describe describe);
  void remove(std::uint64_t cache) { caches_.erase(cache); }
  void record_mapping(event::MapEnded result, Time now);

  /// The offer as a source for `receive`, with its path. Throws if the offer is malformed.
  ///
  /// If the cache is to be mapped, the first call emits MapCache, and all calls return nothing
  /// until `record_mapping` has the result. A failure that may be temporary is retried by a later
  /// offer.
  std::optional<OfferedSource> open(LinkId link, const message::Offer& offer,
                                    const event::Receive& receive, ProtocolState& state);

 private:
  /// The attempt to map one cache for one reading device.
  struct ReaderMapping {
    Device reader;
    std::optional<event::MapEnded> result{};
    Time retry_at = kNever;
  };

  struct PeerCache {
    CachePtr described;  ///< The layout only, with no addresses.
    std::shared_ptr<const CacheExport> exported;
    std::vector<ReaderMapping> mappings;

    /// The result of the attempt for `reader`, or null while it runs. Starts it if there is none.
    const event::MapEnded* mapping_for(LinkId link, std::uint64_t id, Device reader,
                                       ProtocolState& state);
  };

  std::map<std::uint64_t, PeerCache> caches_;
};

}  // namespace kvferry::detail
