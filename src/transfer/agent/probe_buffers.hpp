// A probe is a chunk of known bytes, which shows whether a lane works and how fast it is.
#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <memory>

#include "transport/lane.hpp"

namespace kvferry::detail {

/// The bytes of a probe that is checked, and of one that is only timed.
constexpr std::uint64_t kCheckedProbeBytes = 64U << 10U;
constexpr std::uint64_t kTimedProbeBytes = 4U << 20U;

/// The memory that probes are sent from and read into, made on first use. It must outlive the
/// lanes.
class ProbeBuffers {
 public:
  Payload source(Memory memory, std::uint64_t bytes);

  /// Where to read a probe. A checked probe's target is cleared, and is its own while the pointer
  /// lives; the result is null while all such targets are taken.
  std::shared_ptr<const Payload> target(Memory memory, std::uint64_t bytes);
  /// Whether a probe's bytes have arrived. Always true for a timed probe.
  static bool arrived(const Payload& target);

 private:
  static constexpr std::size_t kCheckedTargets = 64;

  std::map<Memory, Buffer> sources_;
  std::map<Memory, Buffer> targets_;  ///< Each has the checked targets, and then the timed one.
  std::shared_ptr<std::bitset<kCheckedTargets>> taken_ =
      std::make_shared<std::bitset<kCheckedTargets>>();
};

}  // namespace kvferry::detail
