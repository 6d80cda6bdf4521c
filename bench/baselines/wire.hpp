#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "baselines/pointer_list.hpp"
#include "transport/ucx/ucx_transport.hpp"

namespace kvferry::baselines {

/// Baselines that move a request between two processes, on UCX configured as an agent configures
/// it. One process calls a `serve_` method while the other calls the matching `fetch_`; both poll
/// until the transfer ends. Buffers are registered on first use, and must outlive this object.
class Wire final : UcxTransport::Listener {
 public:
  Wire(bool tcp_only, const std::string& ucx_library);
  ~Wire() override { transport_.shut_down(); }
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  Wire(Wire&&) = delete;
  Wire& operator=(Wire&&) = delete;

  [[nodiscard]] std::string address() const { return transport_.address(); }
  void connect(const std::string& address);

  /// Sends contiguous memory in messages of `chunk_bytes`: the upper bound for a staged transfer.
  void serve_contiguous(const Buffer& from, std::uint64_t bytes, std::uint64_t chunk_bytes);
  void fetch_contiguous(const Buffer& to, std::uint64_t bytes, std::uint64_t chunk_bytes);

  /// Makes one RDMA put for each fragment. The sender describes the destination over `stand_in`, a
  /// local buffer whose offsets, modulo 2^48, equal those in the receiver's `cache`.
  /// `fetch_fragments` returns the number of fragments.
  void serve_fragments(const Buffer& cache, const Span& source, const Span& destination,
                       const Buffer& stand_in);
  std::size_t fetch_fragments(const Buffer& cache);

  /// Gathers by a pointer list, sends one message, and scatters by a pointer list. The two sides
  /// build their lists concurrently.
  void serve_listed(const Buffer& staging, const Span& source, const Span& destination);
  void fetch_listed(const Buffer& staging, const Span& source, const Span& destination);

 private:
  struct Announced {
    std::uint64_t index;
    UcxTransport::Announcement chunk;
  };

  void on_accept(LinkId link, std::string_view /*peer*/) override { link_ = link; }
  void on_loss(LinkId link, std::string_view reason) override;
  void on_message(LinkId /*link*/, std::string_view message) override {
    inbox_.emplace_back(message);
  }
  void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes,
                UcxTransport::Announcement chunk) override;
  void on_complete(std::uint64_t operation, std::string_view failure) override;

  template <typename Condition>
  void poll_until(const Condition& condition);
  std::string next_message();
  UcxTransport::Payload payload(const Buffer& buffer, std::uint64_t offset, std::uint64_t bytes);
  void send_all(const Buffer& from, std::uint64_t bytes, std::uint64_t chunk_bytes);
  void read_all(const Buffer& to, std::uint64_t bytes, std::uint64_t chunk_bytes);
  PointerList& list_for(const Buffer& buffer);

  UcxTransport transport_;
  std::map<const Buffer*, std::shared_ptr<void>> registrations_;
  LinkId link_ = 1;
  std::deque<std::string> inbox_;
  std::deque<Announced> announced_;
  std::uint64_t unfinished_ = 0;
  std::string failure_;
  std::optional<PointerList> list_;
};

}  // namespace kvferry::baselines
