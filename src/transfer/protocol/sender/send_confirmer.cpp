#include "transfer/protocol/sender/send_confirmer.hpp"

#include <memory>
#include <utility>
#include <vector>

namespace kvferry::detail {

void SendConfirmer::on_done(LinkId link, const message::Done& done) {
  const FlowId id{.link = link, .transfer = done.transfer};
  SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr) return;
  require(flow->entry->send && !flow->done, "it is done with what is not on offer");
  require(!state_->options.checksum || !done.checked.empty() ||
              (flow->pulled_bytes == 0 && done.direct_bytes == 0),
          "it has left out the checksum");
  flow->checked_bytes = flow->entry->require_on_offer(done.checked);
  flow->done = done;
  if (flow->entry->all_ready) answer(id);
}

void SendConfirmer::on_all_ready(const SendEntry& entry) {
  // Iterate over a copy, since a confirmation erases its flow.
  for (const FlowId id : std::vector(entry.flows)) answer(id);
}

void SendConfirmer::answer(FlowId id) {
  const SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr || !flow->done) return;
  if (flow->done->checked.empty()) {
    finisher_->confirm_flow(id);
  } else {
    queue_.push(id, flow->checked_bytes);
  }
}

void SendConfirmer::start_checksums() {
  queue_.run([this](FlowId id) { return start_checksum(id); });
}

TurnResult SendConfirmer::start_checksum(FlowId id) {
  SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr) return {};
  ChecksumSlot* slot = slots_.first_free();
  if (slot == nullptr) return {.blocked_by = BlockedBy::no_room};
  SendEntry& entry = *flow->entry;
  const SpanData& span = *entry.send->span;
  std::shared_ptr<const Plan> plan;
  try {
    plan = std::make_shared<Plan>(Plan::gather(span, flow->done->checked));
  } catch (const Error& error) {
    finisher_->abort_flow(id, error);
    return {};
  }
  *slot = {.stage = ChecksumSlot::Stage::running, .flow = id, .entry = &entry};
  ++flow->running_operations;
  ++entry.running_kernels;
  entry.stats.count_launch();
  state_->emit(action::ComputeChecksum{.operation = slots_.operation_of(*slot),
                                       .plan = std::move(plan),
                                       .device = span.cache->device});
  return {};
}

void SendConfirmer::checksum_ended(const event::OperationEnded& ended) {
  const ChecksumSlot slot = std::exchange(slots_.at(ended.operation), {});
  if (ended.error) finisher_->abort_send(*slot.entry, *ended.error);
  compare(slot.flow, ended.checksum);
  // The kernel counts as running up to here, which keeps the entry alive through the calls above.
  --slot.entry->running_kernels;
  table_->finish_if_done(*slot.entry);
}

/// Ends the flow, if it still exists, according to whether the two checksums agree.
void SendConfirmer::compare(FlowId id, std::uint64_t at_source) {
  const SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr) return;
  if (at_source == flow->done->checksum) {
    finisher_->confirm_flow(id);
    return;
  }
  finisher_->abort_flow(
      id,
      {ErrorCode::mismatch,
       concat("the checksum is ", std::hex, at_source, " at the source and ", flow->done->checksum,
              " at the destination: cells were damaged on the way, or written meanwhile")});
}

}  // namespace kvferry::detail
