// Starts puts and restores, in which a client copies between its own cache and the pool.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "copy/packing_backoff.hpp"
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

/// What all operations of one client share. It must outlive the client's JobThreads.
struct ClientContext {
  StoreService* service;
  PoolPinner* pinner;
  CopyPolicy policy;
  std::optional<bool> pack{};
  // Only the thread that runs puts uses the rest.
  packing::Backoff packing_backoff{};
  std::deque<ActivePut> active_puts{};  ///< Oldest first.
  const PolledJob* next_put = nullptr;  ///< The first put that is ready and waits for its turn.
};

/// Both functions throw if the arguments are wrong. Later failures are reported by the handle.
Handle start_put(ClientContext& context, JobThread& thread, const SpanPtr& span,
                 const PageKeys& keys, Stream stream);
Handle start_restore(ClientContext& context, JobThread& thread, const SpanPtr& span, const Hit& hit,
                     Stream stream);

}  // namespace kvferry::detail::store
