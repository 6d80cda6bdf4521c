#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "baselines/pointer_list.hpp"
#include "transport/nixl/nixl_agent.hpp"

namespace kvferry::baselines {

/// A baseline of NIXL alone, configured as an agent configures it. One process exposes its buffers,
/// and the other reads them. Buffers must outlive this object.
class NixlWire {
 public:
  NixlWire(const std::string& library, bool serves);

  void expose(const Buffer& buffer);
  [[nodiscard]] std::string metadata() const { return agent_.metadata(); }
  void meet(const std::string& metadata) { peer_ = agent_.add_peer(metadata); }

  /// Reads contiguous memory of the same kind as `to`, with one descriptor for each `chunk_bytes`.
  void read_contiguous(const Buffer& to, std::uintptr_t from, std::uint64_t bytes,
                       std::uint64_t chunk_bytes);

  /// Prepares a read into `cache` with one descriptor for each fragment, and returns their number.
  /// `source` is described over `stand_in`, a local buffer whose offsets, modulo 2^48, equal those
  /// in the peer's cache at address `from`.
  std::size_t list_fragments(const Span& source, const Span& destination, const Buffer& stand_in,
                             std::uintptr_t from, const Buffer& cache);
  void read_fragments() { run(fragments_); }

 private:
  using Pieces = std::vector<NixlAgent::AddressRange>;

  NixlAgent::Read prepare(Memory memory, const Pieces& to, const Pieces& from);
  void run(const NixlAgent::Read& read);

  NixlAgent agent_;
  std::string peer_;
  NixlAgent::Read fragments_;
};

}  // namespace kvferry::baselines
