#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "runtime/os/event_loop.hpp"
#include "transport/lane.hpp"
#include "transport/nixl/nixl_reads.hpp"

namespace kvferry::detail {

struct NixlLocation {
  std::uint64_t address = 0;
  std::string metadata{};  ///< The sender's NIXL metadata, if the receiver lacks the latest.
};

auto fields(MaybeConst<NixlLocation> auto& x) { return std::tie(x.address, x.metadata); }

/// Carries chunks by NIXL's reads. NIXL chooses the network for itself.
class NixlLane final : public Lane {
 public:
  NixlLane(EventLoop& loop, const NixlAgent::Options& options);

  void register_memory(const Buffer& buffer, Role role) override;
  std::string offer(LinkId link, const frame::LaneRequest& request) override;
  std::string send(LinkId link, const Payload& source, const Done& pushed) override;

  void connect(const Offered& offered, const Done& done) override;
  void read(LinkId link, const frame::Chunk& chunk, const Payload& target,
            const Done& done) override;
  void skip(LinkId link, const frame::Chunk& chunk) override { take_location(link, chunk); }

  void remove_link(LinkId link) override;
  bool poll() override;
  Time prepare_to_sleep() override { return reads_.deadline(); }

 private:
  std::uintptr_t take_location(LinkId link, const frame::Chunk& chunk);

  EventLoop* loop_;
  /// The NIXL agent that peers read from. `reads_` has another, which may be replaced.
  NixlAgent server_;
  NixlReads reads_;
  std::set<const Buffer*> served_;  ///< The buffers that are registered with `server_`.
  std::set<LinkId> has_metadata_;   ///< The links whose peer has the latest metadata.
  std::vector<NixlReads::ReadResult> ended_;
};

}  // namespace kvferry::detail
