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

/// Messages travel in bundles, each one of UCX's active messages, and the receiver reads chunks by
/// their rendezvous.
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
    return links_.empty() && operations_.size() == spare_.size() && reports_.empty();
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
  struct Link {
    ucp_ep_h endpoint = nullptr;
    std::uint64_t sent = 0;
    std::uint64_t delivered = 0;
    std::map<std::uint64_t, std::string> early;  ///< Bundles that overtook an earlier one.
    std::string bundle;                          ///< Not yet sent: messages, each after its length.
    std::size_t bundled = 0;
    std::shared_ptr<void> withheld;
  };

  /// What must stay in place until UCX has finished with it.
  struct Operation {
    UcxTransport* owner = nullptr;
    std::optional<std::uint64_t> reported_as;
    LinkId link = 0;
    std::uint64_t sequence = 0;
    ChunkTag tag;
    std::string bundle;
  };

  /// UCX's callbacks only take notes, since they may not close endpoints.
  struct Report {
    enum class Kind : std::uint8_t { accept, loss, message, chunk, completion };
    Kind kind;
    std::uint64_t id;  ///< The link, or the operation.
    ChunkTag tag{};
    Announcement chunk = nullptr;
    std::size_t bytes = 0;   ///< Of the chunk, or of the text.
    std::size_t offset = 0;  ///< Of the text in `texts_`.
  };

  ucs_status_t open(LinkId link, ucp_ep_params_t params);
  void destroy(LinkId link);
  void post(LinkId id, Link& link);
  Operation& begin(LinkId link, std::optional<std::uint64_t> reported_as);
  static ucp_request_param_t parameters(Operation& operation, const Payload* payload);
  void track(Operation& operation, ucs_status_ptr_t request);
  void complete(Operation& operation, ucs_status_t status);
  void note(Report::Kind kind, std::uint64_t id, std::string_view text);
  void deliver(const Report& report, std::string_view texts, Listener& listener);
  [[nodiscard]] std::optional<LinkId> link_of(const ucp_am_recv_param_t& param) const;

  void set_handler(unsigned id, ucp_am_recv_callback_t handler);
  void accept(ucp_conn_request_h request);
  void take_bundle(LinkId id, std::uint64_t sequence, std::string_view bundle);
  void unpack(LinkId id, std::string_view bundle);
  static ucs_status_t message_arrived(void* self, const void* header, std::size_t header_bytes,
                                      void* data, std::size_t bytes,
                                      const ucp_am_recv_param_t* param);
  static ucs_status_t chunk_announced(void* self, const void* header, std::size_t header_bytes,
                                      void* data, std::size_t bytes,
                                      const ucp_am_recv_param_t* param);

  std::unordered_map<LinkId, Link> links_;
  std::unordered_map<ucp_ep_h, LinkId> by_endpoint_;
  std::map<LinkId, Time> lingering_;
  std::vector<LinkId> unflushed_;
  LinkId last_inbound_ = kInbound;
  std::vector<std::unique_ptr<Operation>> operations_;
  std::vector<Operation*> spare_;
  std::vector<Report> reports_;
  std::vector<Report> delivering_;
  std::string texts_;
  std::string delivering_texts_;
  std::string address_;
  std::shared_ptr<void> withheld_;
  bool listening_ = true;
  /// UCX was called since its last progress. It may have put work off, which would wake nobody.
  bool stirred_ = false;
  // Last, so that it goes first: destroying a worker can still run callbacks.
  UcxWorker ucx_;
  const UcxApi* api_;
  bool ipv6_;
  bool own_user_only_;
  ucp_listener_h listener_ = nullptr;
  int descriptor_ = -1;
};

}  // namespace kvferry::detail
