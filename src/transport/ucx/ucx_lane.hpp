#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "runtime/os/event_loop.hpp"
#include "transport/lane.hpp"
#include "transport/ucx/ucx_worker.hpp"

namespace kvferry::detail {

struct UcxOffer {
  std::string worker_address;
};

struct UcxLocation {
  std::uint64_t address = 0;
  std::string remote_key;
};

auto fields(MaybeConst<UcxOffer> auto& x) { return std::tie(x.worker_address); }
auto fields(MaybeConst<UcxLocation> auto& x) { return std::tie(x.address, x.remote_key); }

/// Carries chunks by RDMA reads, on a UCX that has no TCP transport and no listener. Only the
/// receiver has an endpoint, and closing it ends that link's reads.
class UcxLane final : public Lane {
 public:
  /// Throws the reason if UCX cannot start on RDMA. The arguments are those of AgentOptions.
  UcxLane(EventLoop& loop, const std::string& library, Duration timeout);
  ~UcxLane() override;
  UcxLane(const UcxLane&) = delete;
  UcxLane& operator=(const UcxLane&) = delete;
  UcxLane(UcxLane&&) = delete;
  UcxLane& operator=(UcxLane&&) = delete;

  void register_memory(const Buffer& buffer, Role /*role*/) override {
    context_.registration(buffer);
  }
  std::string offer(LinkId link, const frame::LaneRequest& request) override;
  std::string send(LinkId link, const Payload& source, const Done& pushed) override;

  void connect(const Offered& offered, const Done& done) override;
  void read(LinkId link, const frame::Chunk& chunk, const Payload& target,
            const Done& done) override;

  void remove_link(LinkId link) override;
  bool poll() override;
  Time prepare_to_sleep() override;

 private:
  /// One asynchronous call of UCX, with what must stay alive until it completes.
  struct Request {
    UcxLane* lane = nullptr;
    Done done;
    std::shared_ptr<ucp_rkey> remote_key;
  };

  ucp_request_param_t begin_request(Request request);
  void track(const ucp_request_param_t& params, ucs_status_ptr_t handle);
  void complete(Request& request, ucs_status_t status);
  EventLoop::Subscription watch(const UcxWorker& worker);

  EventLoop* loop_;
  UcxContext context_;
  const UcxApi* api_;
  std::list<Request> requests_;  ///< Before the workers, whose destruction can still run callbacks.
  std::map<LinkId, ucp_ep_h> endpoints_;
  // With one worker, UCX would merge the two links of agents that read from each other.
  UcxWorker server_;
  UcxWorker reader_;
  std::array<EventLoop::Subscription, 2> watches_;
};

}  // namespace kvferry::detail
