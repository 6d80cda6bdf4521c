#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "transport/transport.hpp"
#include "transport/ucx/ucx_worker.hpp"

namespace kvferry::detail {

/// The Transport on UCX. Messages are batched into bundles, and each bundle is one UCX active
/// message. A chunk is an active message that the receiver reads by UCX's rendezvous protocol.
class UcxTransport final : public Transport {
 public:
  UcxTransport(const Address& listen, const UcxOptions& options);
  ~UcxTransport() override;
  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;
  UcxTransport(UcxTransport&&) = delete;
  UcxTransport& operator=(UcxTransport&&) = delete;

  [[nodiscard]] const UcxWorker& ucx() const { return ucx_; }
  /// Null for a link that is gone.
  [[nodiscard]] ucp_ep_h endpoint(LinkId link) const;
  [[nodiscard]] bool is_open(LinkId link) const {
    return endpoint(link) != nullptr && !lingering_.contains(link);
  }

  [[nodiscard]] const std::string& address() const override { return address_; }
  [[nodiscard]] std::size_t link_count() const override { return links_.size(); }
  [[nodiscard]] bool drained() const override {
    return links_.empty() && requests_.size() == free_requests_.size() && notifications_.empty();
  }

  void connect(LinkId link, const Address& address) override;
  void close(LinkId link, bool linger) override;
  void stop_listening() override { listening_ = false; }
  void shut_down() noexcept override;

  std::shared_ptr<void> register_memory(const Buffer& buffer) override {
    return ucx_.register_memory(buffer);
  }
  [[nodiscard]] bool carries_device_memory(LinkId link) const override;

  void send(LinkId id, std::string_view message) override;
  void flush() override;
  void send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                  std::uint64_t operation) override;
  void read_chunk(Announcement chunk, const Payload& payload, std::uint64_t operation) override;
  void drop_chunk(Announcement chunk) override;

  bool poll(Listener& listener) override;
  std::optional<int> prepare_to_sleep() override;
  [[nodiscard]] Time deadline() const override;

 private:
  struct UcxLink {
    ucp_ep_h endpoint = nullptr;
    std::uint64_t bundles_sent = 0;
    std::uint64_t bundles_delivered = 0;
    std::map<std::uint64_t, std::string> out_of_order;  ///< Bundles that overtook an earlier one.
    std::string bundle;  ///< The unsent messages, each prefixed by its length.
    std::size_t bundled_messages = 0;
    std::shared_ptr<void> close_on_fork;
  };

  /// One asynchronous UCX call, with the data that must stay in place until the call completes.
  struct UcxRequest {
    UcxTransport* owner = nullptr;
    /// The caller's operation number, for a chunk. Empty for the transport's own requests, whose
    /// failure is reported as the loss of `link`.
    std::optional<std::uint64_t> reported_as;
    LinkId link = 0;
    std::uint64_t sequence = 0;
    ChunkTag tag;
    std::string bundle;
  };

  /// A pending call of the Listener. UCX's callbacks may not close endpoints, so they only queue
  /// notifications, and `poll` delivers them.
  struct Notification {
    enum class Kind : std::uint8_t { accept, loss, message, chunk, completion };
    Kind kind;
    std::uint64_t id;  ///< The link, or the operation.
    ChunkTag tag{};
    Announcement chunk = nullptr;
    std::size_t bytes = 0;   ///< The size of the chunk, or of the text.
    std::size_t offset = 0;  ///< Where the text starts in `texts_`.
  };

  ucs_status_t open(LinkId link, ucp_ep_params_t params);
  void destroy(LinkId link);
  void send_bundle(LinkId id, UcxLink& link);
  UcxRequest& new_request(LinkId link, std::optional<std::uint64_t> reported_as);
  static ucp_request_param_t request_params(UcxRequest& request, const Payload* payload);
  void track(UcxRequest& request, ucs_status_ptr_t handle);
  void complete(UcxRequest& request, ucs_status_t status);
  void notify(Notification::Kind kind, std::uint64_t id, std::string_view text);
  void deliver(const Notification& notification, std::string_view texts, Listener& listener);
  [[nodiscard]] std::optional<LinkId> link_of(const ucp_am_recv_param_t& param) const;

  void set_handler(unsigned id, ucp_am_recv_callback_t handler);
  void accept(ucp_conn_request_h request);
  void receive_bundle(LinkId id, std::uint64_t sequence, std::string_view bundle);
  void unpack_bundle(LinkId id, std::string_view bundle);
  static ucs_status_t message_arrived(void* self, const void* header, std::size_t header_bytes,
                                      void* data, std::size_t bytes,
                                      const ucp_am_recv_param_t* param);
  static ucs_status_t chunk_announced(void* self, const void* header, std::size_t header_bytes,
                                      void* data, std::size_t bytes,
                                      const ucp_am_recv_param_t* param);

  std::unordered_map<LinkId, UcxLink> links_;
  std::unordered_map<ucp_ep_h, LinkId> by_endpoint_;
  std::map<LinkId, Time> lingering_;
  std::vector<LinkId> unflushed_;
  LinkId last_inbound_ = kInbound;
  std::vector<std::unique_ptr<UcxRequest>> requests_;
  std::vector<UcxRequest*> free_requests_;
  std::vector<Notification> notifications_;
  std::vector<Notification> delivering_;
  std::string texts_;
  std::string delivering_texts_;
  std::string address_;
  std::shared_ptr<void> close_on_fork_;
  bool listening_ = true;
  /// UCX was called after the last ucp_worker_progress. UCX may have deferred work that would not
  /// wake the descriptor, so the caller must poll again before sleeping.
  bool needs_progress_ = false;
  // Declared after the containers, so that the worker is destroyed first: its destruction can still
  // run callbacks.
  UcxWorker ucx_;
  const UcxApi* api_;
  bool ipv6_;
  bool own_user_only_;
  ucp_listener_h listener_ = nullptr;
  int descriptor_ = -1;
};

}  // namespace kvferry::detail
