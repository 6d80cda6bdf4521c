#include "store/schema/checks.hpp"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "layout/limits.hpp"
#include "runtime/clock.hpp"
#include "runtime/os/memory_limit.hpp"
#include "store/schema/host_pool.hpp"
#include "store/schema/keys.hpp"
#include "store/schema/limits.hpp"

namespace kvferry::detail::store {

void require_valid_options(const StoreOptions& options) {
  require_within(options.page_tokens, 1, kMaxPageTokens, "page_tokens");
  require_within(options.host_bytes, static_cast<std::int64_t>(slot_bytes_for(0)), kMaxHostBytes,
                 "host_bytes");
  // The kernel would kill the process once the pool had filled.
  if (const std::optional<std::uint64_t> limit = memory_limit()) {
    require(std::cmp_less(options.host_bytes, *limit), "host_bytes is ", options.host_bytes,
            ", but this process's cgroup has a memory limit of ", *limit, " B");
  }
  to_duration(options.put_timeout, "put_timeout");
  if (options.disk_path.empty()) {
    require(options.disk_bytes == 0, "disk_bytes is ", options.disk_bytes,
            ", but there is no disk_path");
    return;
  }
  require(options.disk_bytes >= 4096, "disk_bytes is ", options.disk_bytes,
          "; expected the disk tier's size, 4096 or more, since there is a disk_path");
}

void require_storable(std::span<const CacheSpec> specs, std::int64_t page_tokens) {
  require_within(std::ssize(specs), 1, kMaxSpecs, "the number of specs");
  for (const CacheSpec& spec : specs) {
    validate(spec);
    require(!spec.model.empty(), "the cache names no model, so a store could not tell its pages ",
            "from another model's; give it one, such as model=\"org/name@revision\"");
    require(spec.model == specs[0].model, "the specs are of models '", specs[0].model, "' and '",
            spec.model, "'; expected one");
    for (const PlaneSpec& plane : spec.planes) {
      require(page_tokens % plane.tokens_per_row == 0, "plane '", plane.name, "': a row of ",
              plane.tokens_per_row, " tokens does not divide the store's pages of ", page_tokens);
    }
  }
}

void require_valid_put(const SpanSelection& selection, const PageKeys& keys,
                       std::int64_t page_tokens, std::uint64_t pool_bytes) {
  require_storable({&selection.spec, 1}, page_tokens);
  require_page_tokens(keys, page_tokens);
  const Range tokens = selection.tokens;
  require_within(tokens.stop, 0, kMaxTokens, "the stop of the tokens");
  require_within(tokens.start, 0, tokens.stop, "the start of the tokens");
  require(std::ssize(keys) >= tokens.stop / page_tokens, "there are ", keys.size(),
          " keys, but tokens ", tokens, " in pages of ", page_tokens, " need ",
          tokens.stop / page_tokens, "; keys count from the request's first page");
  const std::uint64_t slot_bytes = slot_bytes_for(pool_bytes);
  std::uint64_t bytes = 0;
  for (const PlaneSpec& plane : selection.spec.planes) {
    const auto rows = static_cast<std::uint64_t>(rows_in_page(plane, page_tokens));
    const std::uint64_t part_bytes =
        std::min<std::uint64_t>(bytes_per_row(plane) * rows, kMaxBytes);
    bytes += (part_bytes + slot_bytes - 1) / slot_bytes * slot_bytes;
  }
  require(bytes <= pool_bytes, "one page of this cache takes ", bytes,
          " B, but the store's host_bytes is ", pool_bytes);
}

}  // namespace kvferry::detail::store
