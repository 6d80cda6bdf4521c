// What this host and process allow for RDMA, checked before UCX starts on it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/clock.hpp"

namespace kvferry::detail {

struct UcxSetting {
  const char* name;
  std::string value;
};

/// Whether the kernel lists a card. Only a trial shows whether the card can reach a peer.
bool host_has_rdma_card();

/// How many of this process's descriptors are for RDMA cards.
std::size_t count_open_rdma_cards();

/// Throws unless this process may lock enough memory for UCX's own pools and for `arena_bytes`.
/// With too low a limit, UCX would try to register its pools for ever.
void require_lockable_memory(std::uint64_t arena_bytes);

/// UCX's setting `TLS` for the lane: the user's `UCX_TLS`, which may be null, without TCP and
/// shared memory. UCX's TCP transport would listen on ports that check no secret. Throws if nothing
/// is left.
std::string rdma_transports(const char* chosen);

/// The agent's own connection tells whether a peer is alive. These settings keep UCX, whose
/// keepalives travel as datagrams, from giving up on a stopped peer before the agent's `timeout`.
std::vector<UcxSetting> keepalive_settings(Duration timeout);

}  // namespace kvferry::detail
