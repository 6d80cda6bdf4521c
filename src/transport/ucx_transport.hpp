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

#include "kvferry/error.hpp"
#include "runtime/clock.hpp"
#include "transport/address.hpp"
#include "transport/link.hpp"
#include "transport/ucx_worker.hpp"

namespace kvferry::detail {

/// Links between processes, which carry ordered messages, and chunks that the receiver reads by
/// rendezvous. For one thread at a time. Only the constructor throws for a failure of UCX; later
/// ones come back through `poll`.
class UcxTransport {
 public:
  /// A chunk that a peer has ready. It must be passed to `read_chunk` or `drop_chunk`.
  using Announcement = void*;

  /// What `poll` reports to. Its methods may call the transport.
  class Listener {
   public:
    Listener() = default;
    virtual ~Listener() = default;
    Listener(const Listener&) = delete;
    Listener& operator=(const Listener&) = delete;
    Listener(Listener&&) = delete;
    Listener& operator=(Listener&&) = delete;

    virtual void on_accept(LinkId link, std::string_view peer) = 0;
    /// The link is gone; there is no need to close it.
    virtual void on_loss(LinkId link, std::string_view reason) = 0;
    virtual void on_message(LinkId link, std::string_view message) = 0;
    virtual void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes, Announcement chunk) = 0;
    /// Once for each `send_chunk` and `read_chunk`, on a closed link too. Only now is the memory
    /// free. `failure` is empty after success.
    virtual void on_complete(std::uint64_t operation, std::string_view failure) = 0;
  };

  /// Registered memory.
  struct Payload {
    std::byte* data = nullptr;
    std::uint64_t bytes = 0;
    Memory memory;
    void* registration = nullptr;
  };

  UcxTransport(const Address& listen, const UcxOptions& options);
  ~UcxTransport();
  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;
  UcxTransport(UcxTransport&&) = delete;
  UcxTransport& operator=(UcxTransport&&) = delete;

  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] const UcxWorker& ucx() const { return ucx_; }
  [[nodiscard]] std::size_t link_count() const { return links_.size(); }
  /// No link is open, and no operation is under way.
  [[nodiscard]] bool drained() const {
    return links_.empty() && operations_.size() == spare_.size() && reports_.empty();
  }

  /// Messages may be sent at once; they wait for the connection.
  void connect(LinkId link, const Address& address);
  /// Nothing more is reported of the link. With `linger`, what was sent gets a moment to arrive.
  void close(LinkId link, bool linger);
  /// Turns new peers away. The port stays bound for as long as the transport lives.
  void stop_listening() { listening_ = false; }
  /// Closes every link and waits for their operations, reporting nothing. Registered memory may
  /// go afterwards.
  void shut_down() noexcept;

  /// Null for a link that is gone.
  [[nodiscard]] ucp_ep_h endpoint(LinkId link) const;
  /// Whether chunks can travel between device memories without passing through the host.
  [[nodiscard]] bool carries_device_memory(LinkId link) const;

  void send(LinkId link, std::string_view message);
  void send_chunk(LinkId link, ChunkTag tag, const Payload& payload, std::uint64_t operation);
  void read_chunk(Announcement chunk, const Payload& payload, std::uint64_t operation);
  void drop_chunk(Announcement chunk);

  /// Makes progress without blocking, and tells whether anything happened.
  bool poll(Listener& listener);
  /// A descriptor that becomes readable on news, or nothing if `poll` must run again first.
  std::optional<int> prepare_to_sleep();
  /// When `poll` must run again, even without news.
  [[nodiscard]] Time deadline() const;

 private:
  struct Link {
    ucp_ep_h endpoint = nullptr;
    std::uint64_t sent = 0;
    std::uint64_t delivered = 0;
    std::map<std::uint64_t, std::string> early;  ///< Messages that overtook an earlier one.
  };

  /// What must stay in place until UCX has finished with it.
  struct Operation {
    UcxTransport* owner = nullptr;
    std::optional<std::uint64_t> reported_as;
    LinkId link = 0;
    std::uint64_t sequence = 0;
    ChunkTag tag;
    std::string message;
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
  void post(LinkId id, std::string_view message);
  Operation& begin(LinkId link, std::optional<std::uint64_t> reported_as);
  static ucp_request_param_t parameters(Operation& operation, const Payload* payload);
  void track(Operation& operation, ucs_status_ptr_t request);
  void complete(Operation& operation, ucs_status_t status);
  void note(Report::Kind kind, std::uint64_t id, std::string_view text);
  void deliver(const Report& report, std::string_view texts, Listener& listener);
  [[nodiscard]] std::optional<LinkId> link_of(const ucp_am_recv_param_t& param) const;

  void set_handler(unsigned id, ucp_am_recv_callback_t handler);
  void accept(ucp_conn_request_h request);
  void take_message(LinkId id, std::uint64_t sequence, std::string_view message);
  static ucs_status_t message_arrived(void* self, const void* header, std::size_t header_bytes,
                                      void* data, std::size_t bytes,
                                      const ucp_am_recv_param_t* param);
  static ucs_status_t chunk_announced(void* self, const void* header, std::size_t header_bytes,
                                      void* data, std::size_t bytes,
                                      const ucp_am_recv_param_t* param);

  std::unordered_map<LinkId, Link> links_;
  std::unordered_map<ucp_ep_h, LinkId> by_endpoint_;
  std::map<LinkId, Time> lingering_;
  LinkId last_inbound_ = kInbound;
  std::vector<std::unique_ptr<Operation>> operations_;
  std::vector<Operation*> spare_;
  std::vector<Report> reports_;
  std::vector<Report> delivering_;
  std::string texts_;
  std::string delivering_texts_;
  std::string address_;
  bool listening_ = true;
  // Last, so that it goes first: destroying a worker can still run callbacks.
  UcxWorker ucx_;
  const UcxApi* api_;
  bool ipv6_;
  ucp_listener_h listener_ = nullptr;
  int descriptor_ = -1;
};

}  // namespace kvferry::detail
