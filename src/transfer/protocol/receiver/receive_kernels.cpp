#include "transfer/protocol/receiver/receive_kernels.hpp"

#include <memory>
#include <utility>
#include <vector>

namespace kvferry::detail {

void ReceiveKernels::queue_direct_copy(OpenReceive& receive) {
  if (std::exchange(receive.copying, true)) return;
  queue_.push({.link = kDirectCopy, .transfer = receive.request.id}, receive.request.span->bytes);
}

void ReceiveKernels::finish_reading(const OpenReceive& receive, ReceiveFlow& flow) {
  if (flow.untaken_bytes > 0 || flow.arrived < flow.wave.end()) return;
  if (flow.checksum) {
    flow.stage = ReceiveFlow::Stage::checking;
    queue_.push({.link = flow.link, .transfer = receive.request.id}, flow.share.bytes);
  } else {
    table_->request_confirmation(receive, flow, 0);
  }
}

void ReceiveKernels::start_kernels() {
  queue_.run([this](FlowId id) { return start_kernel(id); });
}

TurnResult ReceiveKernels::start_kernel(FlowId id) {
  OpenReceive* receive = table_->find(id.transfer);
  if (receive == nullptr || receive->error) return {};
  ReceiveKernelSlot* slot = slots_.first_free();
  if (slot == nullptr) return {.blocked_by = BlockedBy::no_room};
  slot->flow = id;
  try {
    if (id.link == kDirectCopy) {
      start_direct_copy(*receive, *slot);
    } else {
      start_checksum(*receive, *table_->find_flow(id).flow, *slot);
    }
  } catch (const Error& error) {
    table_->fail(*receive, nullptr, error);
  }
  return {};
}

/// Copies, in one launch, all the cells that the direct sources have ready.
void ReceiveKernels::start_direct_copy(OpenReceive& receive, ReceiveKernelSlot& slot) {
  std::vector<SpanPtr> sources;
  std::vector<Share> shares;
  for (ReceiveFlow& flow : receive.flows) {
    Share cells = flow.moving_directly() ? flow.take_ready_cells() : Share{};
    if (cells.bytes == 0) continue;
    sources.push_back(flow.source->span);
    shares.push_back(std::move(cells));
  }
  receive.copying = !shares.empty();
  if (shares.empty()) return;
  const SpanData& destination = *receive.request.span;
  const auto plan = std::make_shared<Plan>(Plan::copy(sources, shares, destination));
  const Device reader = receive.request.reader(sources.front()->cache->device);
  slot.stage = ReceiveKernelSlot::Stage::copying;
  ++receive.running_kernels;
  receive.stats.count_launch();
  receive.stats.begin_moving(state_->now);
  state_->emit(action::RunPlan{.operation = slots_.operation_of(slot),
                               .plan = plan,
                               .chunk = plan->whole(),
                               .device = reader,
                               .region = {},
                               .to_host = reader != destination.cache->device});
}

void ReceiveKernels::start_checksum(OpenReceive& receive, const ReceiveFlow& flow,
                                    ReceiveKernelSlot& slot) {
  const SpanData& destination = *receive.request.span;
  auto plan =
      std::make_shared<Plan>(Plan::scatter(*flow.source->span, flow.share.boxes, destination));
  slot.stage = ReceiveKernelSlot::Stage::checksumming;
  ++receive.running_kernels;
  receive.stats.count_launch();
  state_->emit(action::ComputeChecksum{.operation = slots_.operation_of(slot),
                                       .plan = std::move(plan),
                                       .device = destination.cache->device});
}

OpenReceive* ReceiveKernels::kernel_ended(const event::OperationEnded& ended) {
  const ReceiveKernelSlot slot = std::exchange(slots_.at(ended.operation), {});
  OpenReceive& receive = table_->at(slot.flow.transfer);
  if (!table_->kernel_ended(receive, ended.error)) return nullptr;
  if (slot.stage == ReceiveKernelSlot::Stage::checksumming) {
    table_->request_confirmation(receive, *table_->find_flow(slot.flow).flow, ended.checksum);
    return &receive;
  }
  receive.copying = false;
  for (ReceiveFlow& flow : receive.flows) {
    if (flow.moving_directly()) finish_reading(receive, flow);
  }
  return &receive;
}

}  // namespace kvferry::detail
