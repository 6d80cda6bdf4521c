// A probe is a chunk of zeros, which shows whether a lane works and how fast it is.
#pragma once

#include <cstdint>
#include <map>

#include "transport/lane.hpp"

namespace kvferry::detail {

/// The memory that probes are sent from and read into, made on first use. It must outlive the
/// lanes.
class ProbeBuffers {
 public:
  static constexpr std::uint64_t kMaxBytes = 4U << 20U;

  Payload payload(Memory memory, std::uint64_t bytes);

 private:
  std::map<Memory, Buffer> buffers_;
};

}  // namespace kvferry::detail
