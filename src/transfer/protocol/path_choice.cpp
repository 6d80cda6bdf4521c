#include "transfer/protocol/path_choice.hpp"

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

}  // namespace

bool should_map(Path option, Device source) { return reason_not_to_map(option, source) == nullptr; }

PathChoice choose_path(const PathInputs& inputs) {
  if (const char* reason = reason_not_to_map(inputs.option, inputs.source))
    return StagedPath{reason};
  if (inputs.mapping_error) return StagedPath{inputs.mapping_error->what()};
  if (!inputs.mapped) return StagedPath{"the source's cache is gone"};
  return DirectPath{inputs.mapped};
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
