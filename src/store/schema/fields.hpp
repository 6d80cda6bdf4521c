// How the store's public structs are serialized. The order is part of the wire format.
#pragma once

#include "kvferry/store.hpp"
#include "runtime/serialize.hpp"

namespace kvferry {

auto fields(MaybeConst<Hit> auto& x) {
  return std::tie(x.tokens, x.store, x.lease, x.disk_tokens, x.cluster_tokens);
}
auto fields(MaybeConst<ModelUsage> auto& x) {
  return std::tie(x.model, x.host_pages, x.host_bytes, x.disk_pages, x.disk_bytes);
}
auto fields(MaybeConst<PageTiers> auto& x) { return std::tie(x.host, x.disk); }
auto fields(MaybeConst<PageEvent> auto& x) {
  return std::tie(x.sequence, x.model, x.key, x.position, x.before, x.after);
}
auto fields(MaybeConst<PageEvents> auto& x) { return std::tie(x.events, x.last, x.lost); }
auto fields(MaybeConst<StoreStats> auto& x) {
  return std::tie(x.pages, x.host_bytes, x.host_bytes_in_use, x.pinned_bytes, x.disk_bytes,
                  x.disk_bytes_in_use, x.clients, x.leases, x.moves, x.lookups, x.lookup_tokens,
                  x.hit_tokens, x.put_bytes, x.restored_bytes, x.demoted_bytes, x.promoted_bytes,
                  x.evicted_pages, x.dropped_pages, x.expired_leases, x.abandoned_puts,
                  x.corrupt_parts, x.disk_errors, x.unsaved_pages, x.late_lookups, x.has_cluster,
                  x.cluster_up, x.cluster_hit_tokens, x.cluster_sent_bytes,
                  x.cluster_received_bytes, x.cluster_errors, x.unshared_pages);
}

}  // namespace kvferry
