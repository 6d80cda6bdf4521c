// How the public structs Hit and StoreStats are serialized. The order is part of the wire format.
#pragma once

#include "kvferry/store.hpp"
#include "runtime/serialize.hpp"

namespace kvferry {

auto fields(MaybeConst<Hit> auto& x) { return std::tie(x.tokens, x.store, x.lease, x.disk_tokens); }
auto fields(MaybeConst<StoreStats> auto& x) {
  return std::tie(x.pages, x.host_bytes, x.host_bytes_in_use, x.pinned_bytes, x.disk_bytes,
                  x.disk_bytes_in_use, x.clients, x.leases, x.moves, x.lookups, x.lookup_tokens,
                  x.hit_tokens, x.put_bytes, x.restored_bytes, x.demoted_bytes, x.promoted_bytes,
                  x.evicted_pages, x.dropped_pages, x.expired_leases, x.abandoned_puts,
                  x.corrupt_parts, x.disk_errors);
}

}  // namespace kvferry
