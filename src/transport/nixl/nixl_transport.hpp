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

/// NIXL carries the chunks, by reads. It has no event for a dead peer, so links and messages stay
/// on UCX, where notes of this class's own go between them.
class NixlTransport final : public Transport, Transport::Listener {
 public:
  NixlTransport(const Address& listen, const UcxOptions& ucx, const std::string& library);

  [[nodiscard]] const std::string& address() const override { return links_.address(); }
  [[nodiscard]] std::size_t link_count() const override { return links_.link_count(); }
  [[nodiscard]] bool drained() const override;

  void connect(LinkId link, const Address& address) override { links_.connect(link, address); }
  void close(LinkId link, bool linger) override;
  void stop_listening() override { links_.stop_listening(); }
  void shut_down() noexcept override;

  std::shared_ptr<void> register_memory(const Buffer& buffer) override;
  [[nodiscard]] bool carries_device_memory(LinkId link) const override;

  void send(LinkId link, std::string_view message) override { links_.send(link, message); }
  void flush() override { links_.flush(); }
  void send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                  std::uint64_t operation) override;
  void read_chunk(Announcement chunk, const Payload& payload, std::uint64_t operation) override;
  void drop_chunk(Announcement chunk) override;

  bool poll(Transport::Listener& listener) override;
  std::optional<int> prepare_to_sleep() override;
  [[nodiscard]] Time deadline() const override;

 private:
  /// A chunk that a peer has ready.
  struct Announced {
    LinkId link = 0;
    std::uint64_t ticket = 0;
    Memory memory;
    std::uintptr_t address = 0;
  };

  /// A chunk that a peer has yet to read.
  struct Lent {
    LinkId link = 0;
    std::uint64_t operation = 0;
  };

  void on_accept(LinkId link, std::string_view peer) override;
  void on_loss(LinkId link, std::string_view reason) override;
  void on_message(LinkId link, std::string_view message) override;
  void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes, Announcement chunk) override;
  void on_complete(std::uint64_t /*operation*/, std::string_view /*failure*/) override {}

  void hear_note(LinkId link, std::string_view bytes);
  Announced take(Announcement chunk);
  void hand_back(LinkId link, std::uint64_t ticket);
  void forget(LinkId link);
  void break_off(LinkId link, std::string_view reason);

  UcxTransport links_;
  bool has_rdma_;
  std::optional<NixlAgent> server_;
  std::optional<NixlReads> reads_;
  std::string metadata_;       ///< The server's.
  std::set<LinkId> informed_;  ///< Links that have it.
  std::uint64_t last_ticket_ = 0;
  std::map<std::uint64_t, Lent> lent_;
  std::vector<std::uint64_t> lost_;  ///< Operations of chunks whose link has gone.
  std::list<Announced> announced_;
  std::vector<NixlReads::Ended> ended_;
  Transport::Listener* listener_ = nullptr;  ///< During `poll`.
};

}  // namespace kvferry::detail
