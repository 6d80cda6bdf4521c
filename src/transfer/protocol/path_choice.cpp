#include "transfer/protocol/path_choice.hpp"

#include <algorithm>
#include <utility>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

/// Why `option` rules out the direct path from `source`, or null.
const char* reason_not_to_map(Path option, Device source) {
  if (option == Path::staged) return "the receiver's path is \"staged\"";
  if (option == Path::automatic && !source.is_gpu()) return "the source's cache is in host memory";
  return nullptr;
}

StagedPath staged_because(const char* reason, const PathInputs& inputs) {
  const bool through_device =
      inputs.destination.is_gpu() && inputs.source.is_gpu() && inputs.link_carries_device_memory;
  const auto limit = [&](const ChunkLimits& limits) {
    return through_device ? limits.device_bytes : limits.host_bytes;
  };
  return {.reason = reason,
          .memory = staging_memory(inputs.destination, through_device),
          .max_chunk_bytes = std::min(limit(inputs.sender_limits), limit(inputs.receiver_limits))};
}

}  // namespace

bool should_map(Path option, Device source) { return reason_not_to_map(option, source) == nullptr; }

PathChoice choose_path(const PathInputs& inputs) {
  if (const char* reason = reason_not_to_map(inputs.option, inputs.source))
    return staged_because(reason, inputs);
  if (inputs.mapping_error) return staged_because(inputs.mapping_error->what(), inputs);
  if (!inputs.mapped) return staged_because("the source's cache is gone", inputs);
  return DirectPath{inputs.mapped};
}

Memory staging_memory(Device device, bool through_device) {
  if (!device.is_gpu()) return {};
  return {.kind = through_device ? Memory::Kind::device : Memory::Kind::pinned,
          .gpu = device.index};
}

void require_usable_paths(Path option, std::span<const OfferedSource* const> sources,
                          std::span<const Share> shares, const SpanData& destination) {
  std::optional<bool> from_gpus;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (shares[i].bytes == 0) continue;
    const OfferedSource& source = *sources[i];
    if (const auto* staged = std::get_if<StagedPath>(&source.path)) {
      require_match(option != Path::direct,
                    "path is \"direct\", but a source cannot be mapped: ", staged->reason);
      continue;
    }
    require_apart(*source.span, destination);
    // One launch copies from all direct sources, so they must all be on GPUs or all on the host.
    const bool on_gpu = source.span->cache->device.is_gpu();
    require_match(std::exchange(from_gpus, on_gpu).value_or(on_gpu) == on_gpu,
                  "path is \"direct\", but some sources are on a GPU and others are not");
  }
}

}  // namespace kvferry::detail
