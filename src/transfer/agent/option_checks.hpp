// Checks of an agent's options that need no agent, so that an engine can run them as it starts.
#pragma once

#include "kvferry/agent.hpp"

namespace kvferry::detail {

/// Leaves out the addresses and the libraries, which depend on the host where the agent runs.
void require_valid_options(const AgentOptions& options);

}  // namespace kvferry::detail
