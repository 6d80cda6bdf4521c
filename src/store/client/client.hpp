// Puts and restores: a client's own copies between its cache and the pool.
#pragma once

#include <cstdint>
#include <deque>

#include "kvferry/store.hpp"
#include "layout/span_data.hpp"
#include "store/client/job_thread.hpp"
#include "store/client/pool_pinner.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

/// A put that has asked for its grant and has not ended.
struct ActivePut {
  const PolledJob* job = nullptr;
  std::uint64_t bytes = 0;

  bool operator==(const ActivePut&) const = default;
};

/// What a client's moves share. It outlives their lanes.
struct ClientContext {
  StoreService* service;
  PoolPinner* pinner;
  CopyPolicy policy;
  /// Puts that have claimed and not ended, oldest first, with their sizes. Only for their lane.
  std::deque<ActivePut> active_puts{};
  const PolledJob* next_put = nullptr;  ///< The first that was ready and had to wait.
};

/// Both throw for what is wrong with the call, and leave the rest to the handle.
Handle start_put(ClientContext& context, JobThread& thread, const SpanPtr& span,
                 const PageKeys& keys, Stream stream);
Handle start_restore(ClientContext& context, JobThread& thread, const SpanPtr& span, const Hit& hit,
                     Stream stream);

}  // namespace kvferry::detail::store
