#include "transfer/agent/option_checks.hpp"

#include <iterator>
#include <string>

#include "runtime/require.hpp"
#include "staging/credits.hpp"
#include "transfer/protocol/limits.hpp"

namespace kvferry::detail {

void require_valid_options(const AgentOptions& options) {
  constexpr Seconds kMinTimeout{0.01};
  require(options.arena_bytes == 0 || (options.arena_bytes >= ArenaSizes::kMinArenaBytes &&
                                       options.arena_bytes <= ArenaSizes::kMaxArenaBytes),
          "arena_bytes is ", options.arena_bytes, "; expected ", ArenaSizes::kMinArenaBytes, " to ",
          ArenaSizes::kMaxArenaBytes);
  require(options.timeout.count() >= kMinTimeout.count(), "timeout is ", options.timeout.count(),
          " s; expected ", kMinTimeout.count(), " or more");
  require_within(std::ssize(options.secret), 0, kMaxKeyBytes, "the length of secret");
  const std::string& name = options.transport;
  require(name == "auto" || name == "tcp" || name == "ucx" || name == "nixl", "transport is '",
          name, R"('; expected "auto", "tcp", "ucx" or "nixl")");
}

}  // namespace kvferry::detail
