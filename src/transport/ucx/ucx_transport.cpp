#include "transport/ucx/ucx_transport.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "runtime/require.hpp"
#include "runtime/serialize.hpp"
#include "transport/tcp/inherited_sockets.hpp"
#include "transport/tcp/socket_owner.hpp"

namespace kvferry::detail {
namespace {

constexpr unsigned kMessageId = 1;
constexpr unsigned kChunkId = 2;
constexpr Duration kLinger = std::chrono::seconds(1);
constexpr std::size_t kMaxOutOfOrderBundles = 1024;
// Over TCP each bundle costs a system call on both sides, but a long bundle delays its first
// message.
constexpr std::size_t kMaxMessagesPerBundle = 8;
constexpr std::size_t kFullBundleBytes = 64U << 10U;
constexpr std::size_t kMaxBundleBytes = kFullBundleBytes + sizeof(std::uint32_t) + kMaxMessageBytes;

// An empty message asks the peer to close the link, and arrives after all earlier messages. UCX's
// own notice of a close travels on a separate socket, and can overtake messages.
constexpr std::string_view kEndOfLink;

}  // namespace

UcxTransport::UcxTransport(const Address& listen, const UcxOptions& options)
    : ucx_(options, listen.ipv6()),
      api_(&ucx_.api()),
      ipv6_(listen.ipv6()),
      own_user_only_(options.own_user_only) {
  set_handler(kMessageId, message_arrived);
  set_handler(kChunkId, chunk_announced);
  api_->check(api_->ucp_worker_get_efd(ucx_.worker(), &descriptor_), "make a descriptor");
  static_cast<void>(listen.advertised());  // Throws before there is a listener to clean up.

  ucp_listener_params_t params{};
  params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
  params.sockaddr = {.addr = listen.native(), .addrlen = listen.size()};
  params.conn_handler = {
      .cb = [](ucp_conn_request_h request,
               void* self) { static_cast<UcxTransport*>(self)->accept(request); },
      .arg = this};
  api_->check(api_->ucp_listener_create(ucx_.worker(), &params, &listener_),
              "listen on " + listen.text() + " (is the port free, and the address this host's?)");
  ucp_listener_attr_t bound{};
  bound.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR;
  api_->ucp_listener_query(listener_, &bound);
  address_ = Address(bound.sockaddr).advertised().text();
  close_on_fork_ = close_in_forked_children(Address(bound.sockaddr));
}

// A socket that UCX has accepted, but whose connection request has not arrived, points to the
// listener until the worker is destroyed. So the listener is destroyed last, and the worker must
// make no progress after that.
UcxTransport::~UcxTransport() {
  shut_down();
  api_->ucp_listener_destroy(listener_);
}

void UcxTransport::shut_down() noexcept {
  stop_listening();
  while (!links_.empty()) destroy(links_.begin()->first);
  const Time limit = Clock::now() + kLinger;
  while (requests_.size() > free_requests_.size() && Clock::now() < limit) {
    api_->ucp_worker_progress(ucx_.worker());
  }
  for (const Notification& notification : std::exchange(notifications_, {})) {
    if (notification.kind == Notification::Kind::chunk) drop_chunk(notification.chunk);
  }
}

void UcxTransport::set_handler(unsigned id, ucp_am_recv_callback_t handler) {
  ucp_am_handler_param_t params{};
  params.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  params.id = id;
  params.flags = UCP_AM_FLAG_WHOLE_MSG;
  params.cb = handler;
  params.arg = this;
  api_->check(api_->ucp_worker_set_am_recv_handler(ucx_.worker(), &params), "set a handler");
}

ucs_status_t UcxTransport::open(LinkId link, ucp_ep_params_t params) {
  params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* owner, ucp_ep_h failed, ucs_status_t status) {
    auto& self = *static_cast<UcxTransport*>(owner);
    if (const auto found = self.by_endpoint_.find(failed); found != self.by_endpoint_.end()) {
      self.notify(Notification::Kind::loss, found->second, self.api_->ucs_status_string(status));
    }
  };
  ucp_ep_h created = nullptr;
  needs_progress_ = true;
  const ucs_status_t status = api_->ucp_ep_create(ucx_.worker(), &params, &created);
  links_[link].endpoint = status == UCS_OK ? created : nullptr;
  if (status == UCS_OK) by_endpoint_[created] = link;
  return status;
}

void UcxTransport::connect(LinkId link, const Address& address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
  params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
  params.sockaddr = {.addr = address.native(), .addrlen = address.size()};
  links_[link].close_on_fork = close_in_forked_children(address);
  const ucs_status_t status = open(link, params);
  if (status != UCS_OK) notify(Notification::Kind::loss, link, api_->ucs_status_string(status));
}

void UcxTransport::accept(ucp_conn_request_h request) {
  ucp_conn_request_attr_t from{};
  from.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR;
  api_->ucp_conn_request_query(request, &from);
  const Address client(from.client_address);
  if (!listening_ || client.ipv6() != ipv6_ || (own_user_only_ && !is_own_users_socket(client))) {
    api_->ucp_listener_reject(listener_, request);
    return;
  }
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
  params.conn_request = request;
  const LinkId link = ++last_inbound_;
  if (open(link, params) == UCS_OK) {
    notify(Notification::Kind::accept, link, client.text());
  } else {
    links_.erase(link);
  }
}

void UcxTransport::close(LinkId link, bool linger) {
  if (!linger || endpoint(link) == nullptr) {
    destroy(link);
  } else if (lingering_.emplace(link, Clock::now() + kLinger).second) {
    UcxLink& closing = links_.at(link);
    Writer(closing.bundle).put(kEndOfLink);
    send_bundle(link, closing);
  }
}

void UcxTransport::destroy(LinkId link) {
  ucp_ep_h closing = endpoint(link);
  links_.erase(link);
  lingering_.erase(link);
  if (closing == nullptr) return;
  by_endpoint_.erase(closing);
  UcxRequest& request = new_request(link, {});
  ucp_request_param_t params = request_params(request, nullptr);
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  track(request, api_->ucp_ep_close_nbx(closing, &params));
}

ucp_ep_h UcxTransport::endpoint(LinkId link) const {
  const auto found = links_.find(link);
  return found == links_.end() ? nullptr : found->second.endpoint;
}

bool UcxTransport::carries_device_memory(LinkId link) const {
  std::array<ucp_transport_entry_t, 32> transports{};
  ucp_ep_attr_t attributes{};
  attributes.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
  attributes.transports = {.entries = transports.data(),
                           .num_entries = transports.size(),
                           .entry_size = sizeof transports[0]};
  if (endpoint(link) == nullptr || api_->ucp_ep_query(endpoint(link), &attributes) != UCS_OK) {
    return false;
  }
  return std::ranges::any_of(std::span(transports).first(attributes.transports.num_entries),
                             [](const ucp_transport_entry_t& transport) {
                               const std::string_view name = transport.transport_name;
                               return name == "cuda_ipc" || name == "srd" ||
                                      name.starts_with("rc_") || name.starts_with("dc_");
                             });
}

UcxTransport::UcxRequest& UcxTransport::new_request(LinkId link,
                                                    std::optional<std::uint64_t> reported_as) {
  if (free_requests_.empty()) {
    free_requests_.reserve(requests_.capacity() + 1);
    free_requests_.push_back(requests_.emplace_back(std::make_unique<UcxRequest>()).get());
  }
  needs_progress_ = true;
  UcxRequest& request = *free_requests_.back();
  free_requests_.pop_back();
  request.owner = this;
  request.link = link;
  request.reported_as = reported_as;
  return request;
}

ucp_request_param_t UcxTransport::request_params(UcxRequest& request, const Payload* payload) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.user_data = &request;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  params.cb.send = [](void* handle, ucs_status_t status, void* data) {
    auto& ended = *static_cast<UcxRequest*>(data);
    ended.owner->api_->ucp_request_free(handle);
    ended.owner->complete(ended, status);
  };
  if (payload != nullptr) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    params.memh = static_cast<ucp_mem_h>(payload->registration);
    params.memory_type = ucx_memory_type(payload->memory);
  }
  return params;
}

void UcxTransport::track(UcxRequest& request, ucs_status_ptr_t handle) {
  if (!UCS_PTR_IS_PTR(handle)) complete(request, UCS_PTR_STATUS(handle));
}

void UcxTransport::complete(UcxRequest& request, ucs_status_t status) {
  const char* failure = status == UCS_OK ? "" : api_->ucs_status_string(status);
  if (request.reported_as) {
    notify(Notification::Kind::completion, *request.reported_as, failure);
  } else if (status != UCS_OK) {
    notify(Notification::Kind::loss, request.link, failure);
  }
  free_requests_.push_back(&request);
}

void UcxTransport::send(LinkId id, std::string_view message) {
  if (message.size() > kMaxMessageBytes) {
    notify(Notification::Kind::loss, id,
           concat("a message of ", message.size(), " B is over the limit of ", kMaxMessageBytes));
    return;
  }
  if (!is_open(id)) return;
  UcxLink& link = links_.at(id);
  if (link.bundle.empty()) unflushed_.push_back(id);
  Writer(link.bundle).put(message);
  if (++link.bundled_messages == kMaxMessagesPerBundle || link.bundle.size() >= kFullBundleBytes)
    send_bundle(id, link);
}

void UcxTransport::flush() {
  for (const LinkId id : unflushed_) {
    const auto link = links_.find(id);
    if (link != links_.end() && !link->second.bundle.empty()) send_bundle(id, link->second);
  }
  unflushed_.clear();
}

void UcxTransport::send_bundle(LinkId id, UcxLink& link) {
  UcxRequest& request = new_request(id, {});
  request.sequence = link.bundles_sent++;
  std::swap(request.bundle, link.bundle);
  link.bundle.clear();
  link.bundled_messages = 0;
  ucp_request_param_t params = request_params(request, nullptr);
  params.flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER;
  track(request,
        api_->ucp_am_send_nbx(link.endpoint, kMessageId, &request.sequence, sizeof request.sequence,
                              request.bundle.data(), request.bundle.size(), &params));
}

void UcxTransport::send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                              std::uint64_t operation) {
  UcxRequest& sending = new_request(link, operation);
  if (endpoint(link) == nullptr) {
    complete(sending, UCS_ERR_NOT_CONNECTED);
    return;
  }
  sending.tag = tag;
  ucp_request_param_t params = request_params(sending, &payload);
  params.flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_RNDV;
  track(sending, api_->ucp_am_send_nbx(endpoint(link), kChunkId, &sending.tag, sizeof sending.tag,
                                       payload.data, payload.bytes, &params));
}

void UcxTransport::read_chunk(Announcement chunk, const Payload& payload, std::uint64_t operation) {
  UcxRequest& reading = new_request(0, operation);
  ucp_request_param_t params = request_params(reading, &payload);
  params.cb.recv_am = [](void* handle, ucs_status_t status, std::size_t, void* data) {
    auto& ended = *static_cast<UcxRequest*>(data);
    ended.owner->api_->ucp_request_free(handle);
    ended.owner->complete(ended, status);
  };
  track(reading,
        api_->ucp_am_recv_data_nbx(ucx_.worker(), chunk, payload.data, payload.bytes, &params));
}

void UcxTransport::drop_chunk(Announcement chunk) {
  needs_progress_ = true;
  api_->ucp_am_data_release(ucx_.worker(), chunk);
}

std::optional<LinkId> UcxTransport::link_of(const ucp_am_recv_param_t& param) const {
  if ((param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) == 0) return std::nullopt;
  const auto found = by_endpoint_.find(param.reply_ep);
  return found == by_endpoint_.end() ? std::nullopt : std::optional(found->second);
}

ucs_status_t UcxTransport::message_arrived(void* self, const void* header, std::size_t header_bytes,
                                           void* data, std::size_t bytes,
                                           const ucp_am_recv_param_t* param) {
  auto& transport = *static_cast<UcxTransport*>(self);
  const std::optional<LinkId> link = transport.link_of(*param);
  if (!link) return UCS_OK;
  std::uint64_t sequence = 0;
  if (header_bytes != sizeof sequence || bytes > kMaxBundleBytes ||
      (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
    transport.notify(Notification::Kind::loss, *link, "the peer sent a malformed message");
    return UCS_OK;
  }
  std::memcpy(&sequence, header, sizeof sequence);
  transport.receive_bundle(*link, sequence, {static_cast<const char*>(data), bytes});
  return UCS_OK;
}

// UCX does not promise to keep active messages in order.
void UcxTransport::receive_bundle(LinkId id, std::uint64_t sequence, std::string_view bundle) {
  UcxLink& link = links_.at(id);
  if (sequence - link.bundles_delivered > kMaxOutOfOrderBundles) {
    notify(Notification::Kind::loss, id, "the peer's messages are out of order");
  } else if (sequence != link.bundles_delivered) {
    link.out_of_order.emplace(sequence, bundle);
  } else {
    unpack_bundle(id, bundle);
    while (auto next = link.out_of_order.extract(++link.bundles_delivered))
      unpack_bundle(id, next.mapped());
  }
}

void UcxTransport::unpack_bundle(LinkId id, std::string_view bundle) {
  try {
    Reader reader(bundle);
    for (std::size_t i = 0; i < kMaxMessagesPerBundle && !reader.at_end(); ++i)
      notify(Notification::Kind::message, id, reader.read<std::string_view>());
    reader.finish();
  } catch (const Error&) {
    notify(Notification::Kind::loss, id, "the peer sent a malformed message");
  }
}

ucs_status_t UcxTransport::chunk_announced(void* self, const void* header, std::size_t header_bytes,
                                           void* data, std::size_t bytes,
                                           const ucp_am_recv_param_t* param) {
  auto& transport = *static_cast<UcxTransport*>(self);
  const std::optional<LinkId> link = transport.link_of(*param);
  if (!link) return UCS_OK;
  ChunkTag tag;
  if (header_bytes != sizeof tag || (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
    transport.notify(Notification::Kind::loss, *link, "the peer sent a malformed chunk");
    return UCS_OK;
  }
  std::memcpy(&tag, header, sizeof tag);
  transport.notifications_.push_back(
      {.kind = Notification::Kind::chunk, .id = *link, .tag = tag, .chunk = data, .bytes = bytes});
  return UCS_INPROGRESS;
}

void UcxTransport::notify(Notification::Kind kind, std::uint64_t id, std::string_view text) {
  notifications_.push_back({.kind = kind, .id = id, .bytes = text.size(), .offset = texts_.size()});
  texts_ += text;
}

void UcxTransport::deliver(const Notification& notification, std::string_view texts,
                           Listener& listener) {
  const bool wanted = links_.contains(notification.id) && !lingering_.contains(notification.id);
  if (notification.kind == Notification::Kind::chunk) {
    if (wanted) {
      listener.on_chunk(notification.id, notification.tag, notification.bytes, notification.chunk);
    } else {
      drop_chunk(notification.chunk);
    }
    return;
  }
  const std::string_view text = texts.substr(notification.offset, notification.bytes);
  if (notification.kind == Notification::Kind::completion) {
    listener.on_complete(notification.id, text);
  } else if (notification.kind == Notification::Kind::loss || text == kEndOfLink) {
    destroy(notification.id);
    if (wanted) listener.on_loss(notification.id, text == kEndOfLink ? "closed by the peer" : text);
  } else if (wanted && notification.kind == Notification::Kind::accept) {
    listener.on_accept(notification.id, text);
  } else if (wanted) {
    listener.on_message(notification.id, text);
  }
}

bool UcxTransport::poll(Listener& listener) {
  flush();
  needs_progress_ = false;
  const bool progressed = api_->ucp_worker_progress(ucx_.worker()) != 0;
  while (!lingering_.empty() && deadline() <= Clock::now()) {
    destroy(
        std::ranges::min_element(lingering_, {}, &decltype(lingering_)::value_type::second)->first);
  }
  if (notifications_.empty()) return progressed;
  delivering_.clear();
  delivering_texts_.clear();
  std::swap(notifications_, delivering_);
  std::swap(texts_, delivering_texts_);
  for (const Notification& notification : delivering_)
    deliver(notification, delivering_texts_, listener);
  return true;
}

std::optional<int> UcxTransport::prepare_to_sleep() {
  flush();
  if (needs_progress_ || !notifications_.empty() || api_->ucp_worker_arm(ucx_.worker()) != UCS_OK)
    return std::nullopt;
  return descriptor_;
}

Time UcxTransport::deadline() const {
  Time first = kNever;
  for (const auto& [link, until] : lingering_) first = std::min(first, until);
  return first;
}

}  // namespace kvferry::detail
