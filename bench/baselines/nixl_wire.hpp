#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "baselines/pointer_list.hpp"
#include "transport/nixl/nixl_agent.hpp"

namespace kvferry::baselines {

/// NIXL by itself, tuned as an agent tunes it. One process only exposes its buffers, and the other
/// reads them. Buffers must outlive the wire.
class NixlWire {
 public:
  NixlWire(const std::string& library, bool serves);

  void expose(const Buffer& buffer);
  [[nodiscard]] std::string metadata() const { return agent_.metadata(); }
  void meet(const std::string& metadata) { peer_ = agent_.meet(metadata); }

  /// Contiguous memory of the same kind as `to`, with a descriptor for each `chunk_bytes`.
  void read_contiguous(const Buffer& to, std::uintptr_t from, std::uint64_t bytes,
                       std::uint64_t chunk_bytes);

  /// Prepares a read into `cache` with a descriptor for each fragment, and returns how many. The
  /// source is described over `stand_in`, a buffer whose offsets, modulo 2^48, are those of the
  /// peer's cache at `from`.
  std::size_t list_fragments(const Span& source, const Span& destination, const Buffer& stand_in,
                             std::uintptr_t from, const Buffer& cache);
  void read_fragments() { run(fragments_); }

 private:
  using Pieces = std::vector<NixlAgent::Pieces::Piece>;

  NixlAgent::Read prepare(Memory memory, const Pieces& to, const Pieces& from);
  void run(const NixlAgent::Read& read);

  NixlAgent agent_;
  std::string peer_;
  NixlAgent::Read fragments_;
};

}  // namespace kvferry::baselines
