#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "transport/nixl/nixl_reads.hpp"
#include "transport/ucx/ucx_transport.hpp"

namespace kvferry::detail {

/// The Transport that moves chunks by NIXL reads. NIXL has no event for a dead peer, so links and
/// messages stay on a UcxTransport. Chunks are announced and acknowledged by notices, which travel
/// among the protocol's messages.
class NixlTransport final : public Transport, Transport::Listener {
 public:
  NixlTransport(const Address& listen, const UcxOptions& ucx, const std::string& library);

  [[nodiscard]] const std::string& address() const override { return ucx_.address(); }
  [[nodiscard]] std::size_t link_count() const override { return ucx_.link_count(); }
  [[nodiscard]] bool drained() const override;

  void connect(LinkId link, const Address& address) override { ucx_.connect(link, address); }
  void close(LinkId link, bool linger) override;
  void stop_listening() override { ucx_.stop_listening(); }
  void shut_down() noexcept override;

  std::shared_ptr<void> register_memory(const Buffer& buffer) override;
  [[nodiscard]] bool carries_device_memory(LinkId link) const override;

  void send(LinkId link, std::string_view message) override { ucx_.send(link, message); }
  void flush() override { ucx_.flush(); }
  void send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                  std::uint64_t operation) override;
  void read_chunk(Announcement chunk, const Payload& payload, std::uint64_t operation) override;
  void drop_chunk(Announcement chunk) override;

  bool poll(Transport::Listener& listener) override;
  std::optional<int> prepare_to_sleep() override;
  [[nodiscard]] Time deadline() const override;

 private:
  /// A chunk that a peer has ready.
  struct IncomingChunk {
    LinkId link = 0;
    std::uint64_t ticket = 0;
    Memory memory;
    std::uintptr_t address = 0;
  };

  /// A chunk that a peer has yet to read.
  struct OutgoingChunk {
    LinkId link = 0;
    std::uint64_t operation = 0;
  };

  void on_accept(LinkId link, std::string_view peer) override;
  void on_loss(LinkId link, std::string_view reason) override;
  void on_message(LinkId link, std::string_view message) override;
  void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes, Announcement chunk) override;
  void on_complete(std::uint64_t /*operation*/, std::string_view /*failure*/) override {}

  void on_notice(LinkId link, std::string_view bytes);
  IncomingChunk take_incoming(Announcement chunk);
  void acknowledge(LinkId link, std::uint64_t ticket);
  void remove_link(LinkId link);
  void fail_link(LinkId link, std::string_view reason);

  UcxTransport ucx_;
  bool has_rdma_;
  /// The NIXL agent that peers read from. `reads_` has another, which may be replaced.
  std::optional<NixlAgent> server_;
  std::optional<NixlReads> reads_;
  std::string metadata_;            ///< The metadata of `server_`.
  std::set<LinkId> metadata_sent_;  ///< Links whose peer was sent `metadata_`.
  std::uint64_t last_ticket_ = 0;
  std::map<std::uint64_t, OutgoingChunk> outgoing_;
  std::vector<std::uint64_t> lost_;  ///< The operations of outgoing chunks whose link has closed.
  std::list<IncomingChunk> incoming_;
  std::vector<NixlReads::ReadResult> ended_;
  Transport::Listener* listener_ = nullptr;  ///< Valid only during `poll`.
};

}  // namespace kvferry::detail
