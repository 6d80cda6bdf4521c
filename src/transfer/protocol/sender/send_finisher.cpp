#include "transfer/protocol/sender/send_finisher.hpp"

#include <string>
#include <utility>

namespace kvferry::detail {

void SendFinisher::end_flow(FlowId id, const std::optional<Error>& error) {
  const SendFlow* flow = find_flow(*links_, id);
  if (flow == nullptr) return;
  SendEntry& entry = *flow->entry;
  if (error && !entry.receivers.error) {
    const std::string& peer = links_->at(id.link).peer;
    entry.receivers.error.emplace(
        error->code(), concat("send of '", entry.key, "' to ", peer, ": ", error->what()));
  }
  erase_flow(id);
  std::erase(entry.flows, id);
  ++entry.receivers.finished;
  table_->finish_if_done(entry);
}

// A send erases all its flows before it gives its blocks back. So if the flow still exists, the
// blocks were held throughout the receiver's reads, which is what Confirm promises.
void SendFinisher::confirm_flow(FlowId id) {
  const SendFlow& flow = links_->at(id.link).flows.at(id.transfer);
  state_->send(id.link, message::Confirm{id.transfer});
  flow.entry->stats.add_bytes(flow.lane, flow.pulled_bytes);
  flow.entry->stats.add_bytes(LaneKind::direct, flow.done->direct_bytes);
  end_flow(id, {});
}

void SendFinisher::abort_flow(FlowId id, const Error& error) {
  if (find_flow(*links_, id) == nullptr) return;
  state_->send(id.link, message::Abort{
                            .transfer = id.transfer, .code = error.code(), .reason = error.what()});
  end_flow(id, error);
}

void SendFinisher::abort_send(SendEntry& entry, const Error& cause) {
  if (entry.ending) return;
  const Error for_receivers(cause.code(), concat("the sender gave up: ", cause.what()));
  table_->begin_ending(entry, for_receivers);
  ReceiverCount& count = entry.receivers;
  std::string progress = count.expected == 0 ? "no receiver had come"
                                             : concat(count.finished, " of ", count.expected,
                                                      " receivers had finished");
  if (!entry.flows.empty())
    progress += concat(", and ", links_->at(entry.flows.front().link).peer, " had not");
  if (!count.error) {
    count.error.emplace(cause.code(),
                        concat("send of '", entry.key, "': ", cause.what(), "; ", progress));
  }
  for (const FlowId id : std::exchange(entry.flows, {})) {
    state_->send(id.link, message::Abort{.transfer = id.transfer,
                                         .code = for_receivers.code(),
                                         .reason = for_receivers.what()});
    erase_flow(id);
  }
  table_->finish_if_done(entry);
}

void SendFinisher::erase_flow(FlowId id) {
  chunks_->discard_gathered(id);
  const SendFlow flow = std::move(links_->at(id.link).flows.extract(id.transfer).mapped());
  flow.entry->stats.release_staging(flow.held_bytes);
}

}  // namespace kvferry::detail
