#include "transfer/protocol/receiver/receive_table.hpp"

#include <algorithm>
#include <string>
#include <utility>

namespace kvferry::detail {

OpenReceive& ReceiveTable::add(TransferId id) {
  OpenReceive& receive = receives_[id];
  receive.stats = StatsBuilder(state_->now);
  return receive;
}

ReceiveTable::LiveFlow ReceiveTable::find_flow(FlowId id) {
  OpenReceive* receive = find(id.transfer);
  if (receive == nullptr || receive->error) return {};
  const auto flow = std::ranges::find(receive->flows, id.link, &ReceiveFlow::link);
  if (flow == receive->flows.end() || flow->stage == ReceiveFlow::Stage::ended) return {};
  return {.receive = receive, .flow = &*flow};
}

std::set<LinkId> ReceiveTable::busy_links() const {
  std::set<LinkId> busy;
  for (const auto& [id, receive] : receives_) {
    for (const ReceiveFlow& flow : receive.flows) {
      if (flow.stage != ReceiveFlow::Stage::ended) busy.insert(flow.link);
    }
  }
  return busy;
}

void ReceiveTable::request_confirmation(const OpenReceive& receive, ReceiveFlow& flow,
                                        std::uint64_t checksum) {
  flow.stage = ReceiveFlow::Stage::confirming;
  flow.last_progress = state_->now;
  Share& share = flow.share;
  state_->send(flow.link,
               message::Done{.transfer = receive.request.id,
                             .direct_bytes = flow.staged_path() == nullptr ? share.bytes : 0,
                             .checked = flow.checksum ? std::move(share.boxes) : std::vector<Box>{},
                             .checksum = checksum});
}

// The receive does not wait for its running reads, which write only arena regions.
void ReceiveTable::fail(OpenReceive& receive, const ReceiveFlow* blamed, const Error& error) {
  if (receive.error) return;
  if (blamed == nullptr && receive.flows.size() == 1) blamed = receive.flows.data();
  receive.error.emplace(error.code(), concat("receive of '", receive.request.key, "'",
                                             blamed == nullptr ? "" : " from " + blamed->address,
                                             ": ", error.what()));
  for (ReceiveFlow& flow : receive.flows) {
    if (flow.stage == ReceiveFlow::Stage::ended) continue;
    flow.stage = ReceiveFlow::Stage::ended;
    state_->send(flow.link, message::Abort{.transfer = receive.request.id,
                                           .code = error.code(),
                                           .reason = receive.error->what()});
  }
  receive.stats.release_staging(slots_->revoke_grants(receive.request.id));
  finish_if_done(receive);
}

bool ReceiveTable::kernel_ended(OpenReceive& receive, const std::optional<Error>& error) {
  // The kernel still counts as running, so `fail` cannot destroy the receive.
  if (error) fail(receive, nullptr, *error);
  --receive.running_kernels;
  if (!receive.error) return true;
  finish_if_done(receive);
  return false;
}

void ReceiveTable::finish_if_done(OpenReceive& receive) {
  const auto ended = [](const ReceiveFlow& flow) {
    return flow.stage == ReceiveFlow::Stage::ended;
  };
  if (receive.running_kernels > 0 || !std::ranges::all_of(receive.flows, ended)) return;
  const TransferId id = receive.request.id;
  const auto with_meta = std::ranges::find_if(
      receive.flows, [](const ReceiveFlow& flow) { return !flow.meta.empty(); });
  std::string meta =
      receive.error || with_meta == receive.flows.end() ? "" : std::move(with_meta->meta);
  state_->emit(action::Finish{.id = id,
                              .stats = receive.stats.build(state_->now),
                              .error = std::move(receive.error),
                              .meta = std::move(meta)});
  receives_.erase(id);
}

}  // namespace kvferry::detail
