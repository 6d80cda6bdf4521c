#include "transfer/agent/driver.hpp"

#include <sys/prctl.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "copy/pinned_memory.hpp"
#include "runtime/cpu/thread_pool.hpp"
#include "transfer/protocol/slots.hpp"

namespace kvferry::detail {
namespace {

// GPU completion does not wake this thread, so poll.
constexpr Duration kGpuPollInterval = std::chrono::microseconds(50);
// A transport ends the operations of a closed link by itself. This limit only bounds the shutdown
// in case the transport fails to.
constexpr Duration kMaxShutdownTime = std::chrono::seconds(5);

std::uint64_t to_tag(OperationId operation) {
  return operation.slot + (operation.role == Role::sender ? 0 : kSlotsPerRole);
}

OperationId from_tag(std::uint64_t tag) {
  return {.role = tag < kSlotsPerRole ? Role::sender : Role::receiver,
          .slot = static_cast<std::uint32_t>(tag % kSlotsPerRole)};
}

Executor::JobKind job_kind_of(const action::RunPlan& run) {
  if (!run.region && run.borrowed == nullptr) return Executor::JobKind::direct;
  return run.operation.role == Role::sender ? Executor::JobKind::gather
                                            : Executor::JobKind::scatter;
}

ProtocolOptions protocol_options(const AgentOptions& options) {
  return {.path = options.path,
          .arena_bytes = options.arena_bytes,
          .timeout = to_duration(options.timeout, "timeout"),
          .checksum = options.checksum,
          .pack = options.pack};
}

Transport::Announcement& announcement_of(void* opaque) {
  return *static_cast<Transport::Announcement*>(opaque);
}

}  // namespace

Driver::Driver(const AgentOptions& options, const OwnAddresses& own, Mailbox& mailbox,
               Monitor& monitor)
    : mailbox_(&mailbox),
      monitor_(&monitor),
      arenas_(options.arena_bytes, options.transport != "tcp"),
      transport_(std::in_place, options, own, arenas_, mailbox.doorbell(),
                 static_cast<Listener&>(*this)),
      direct_allowed_(options.path != Path::staged),
      exporter_(direct_allowed_),
      mapper_(mailbox.doorbell(), monitor),
      protocol_(protocol_options(options)),
      executor_(std::in_place, contexts_, mailbox.doorbell(), kSlotsPerRole),
      chunk_traces_(std::size_t{2} * kSlotsPerRole) {
  // The caller's GPU is most likely that of its caches, and the first request should not wait for
  // it.
  try {
    if (const std::optional<int> gpu = gpu::current_device()) executor_->prepare(*gpu);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a transfer on that GPU will report it.
  }
}

void Driver::run() noexcept {
  prctl(PR_SET_TIMERSLACK, 1000UL);  // In ns. The default slack would double kGpuPollInterval.
  try {
    loop();
  } catch (const std::exception&) {
    stop_after_failure(current_error());
  }
}

void Driver::loop() {
  Time last_activity = Clock::now();
  while (true) {
    if (step()) {
      last_activity = Clock::now();
      continue;
    }
    if (closed_at_ && open_.empty() &&
        (transport_->drained() || Clock::now() > *closed_at_ + kMaxShutdownTime)) {
      return;
    }
    wait_for_work(last_activity);
  }
}

bool Driver::step() {
  bool active = mailbox_->doorbell().consume_ring();
  if (active) {
    mailbox_->take(commands_);
    for (Command& command : commands_) run_command(std::move(command));
    commands_.clear();
  }
  active |= transport_->poll();
  active |= poll_work();
  // Tick after polling the transport. If this process was paused, the messages that arrived
  // meanwhile must count before any timeout does.
  if (protocol_.deadline() <= Clock::now()) dispatch(event::Tick{});
  monitor_->connections = transport_->link_count();
  monitor_->arena_bytes = arenas_.total_bytes();
  notify_callers();
  return active;
}

// Flush messages to peers first, because a process may exit as soon as its send has ended.
void Driver::notify_callers() {
  transport_->flush();
  for (const TransferId id : to_wake_) mailbox_->wake_waiter(id);
  to_wake_.clear();
  for (action::Finish& finish : to_finish_) mailbox_->finish(std::move(finish));
  to_finish_.clear();
}

void Driver::wait_for_work(Time last_activity) {
  const Time now = Clock::now();
  if (now - last_activity < spin_time()) {
    std::this_thread::yield();
    return;
  }
  const Time transport_deadline = transport_->prepare_to_sleep();
  const bool polling = executor_->needs_polling() || !gates_.empty() || closed_at_;
  mailbox_->doorbell().sleep(transport_->descriptor(),
                             std::min({protocol_.deadline(), transport_deadline,
                                       polling ? now + kGpuPollInterval : kNever}));
}

/// Stops the agent and fails all transfers, after an error that leaves the protocol's state in
/// doubt, such as running out of memory.
void Driver::stop_after_failure(const Error& error) {
  mailbox_->close();
  executor_.reset();
  transport_.reset();
  const Error reported(ErrorCode::system, concat("the agent has stopped: ", error.what()));
  monitor_->log(LogLevel::error, reported.what());
  mailbox_->fail_all(reported);
}

void Driver::run_command(Command command) {
  ProtocolEvent& event = command.event;
  if (auto* send = std::get_if<event::Send>(&event)) {
    begin(std::move(*send), std::move(command.stream_event));
  } else if (auto* receive = std::get_if<event::Receive>(&event)) {
    begin(std::move(*receive), std::move(command.stream_event));
  } else if (const auto* ready = std::get_if<event::Ready>(&event);
             ready != nullptr && (command.stream_event || gates_.holds(ready->id))) {
    const TransferId id = ready->id;
    if (open_.contains(id)) gates_.add(id, std::move(command.stream_event), std::move(event));
  } else {
    if (std::holds_alternative<event::Close>(event)) {
      closed_at_ = Clock::now();
      transport_->stop_listening();
    }
    dispatch(std::move(event));
  }
}

// A send that waits for its stream is offered at once, so that the receiver plans meanwhile.
void Driver::begin(event::Send send, StreamEvent stream_event) {
  open_[send.id] = {.role = Role::sender, .trace = Trace("send")};
  send.exported = exporter_.export_of(send.span->cache);
  if (stream_event) {
    const bool whole = std::exchange(send.ready, false);
    gates_.add(send.id, std::move(stream_event),
               event::Ready{.id = send.id, .more = whole ? Readiness::whole() : Readiness{}});
  }
  dispatch(std::move(send));
}

void Driver::begin(event::Receive receive, StreamEvent stream_event) {
  open_[receive.id] = {.role = Role::receiver, .trace = Trace("receive")};
  receive.ready = !stream_event;
  if (direct_allowed_) receive.pinned_through = gpu_that_pinned(*receive.span);
  if (stream_event)
    gates_.add(receive.id, std::move(stream_event), event::StreamReached{receive.id});
  dispatch(std::move(receive));
}

bool Driver::poll_work() {
  results_.clear();
  executor_->collect(results_);
  for (Executor::Result& result : results_) {
    due_.emplace_back(event::OperationEnded{.operation = from_tag(result.tag),
                                            .error = std::move(result.error),
                                            .checksum = result.checksum,
                                            .packed_size = result.packed_size});
  }
  gates_.collect(due_);
  mapper_.collect(due_);
  const bool active = !due_.empty();
  for (ProtocolEvent& event : due_) dispatch(std::move(event));
  due_.clear();
  return active;
}

// An action that fails at once appends its event to `pending_events_`, so the protocol is never
// re-entered.
void Driver::dispatch(ProtocolEvent event) {
  pending_events_.push_back(std::move(event));
  // NOLINTNEXTLINE(modernize-loop-convert): the vector grows during the loop.
  for (std::size_t i = 0; i < pending_events_.size(); ++i) {
    std::vector<ProtocolAction>& actions =
        protocol_.on(std::move(pending_events_[i]), Clock::now());
    monitor_->arena_bytes_in_use = protocol_.credits().in_use();
    for (ProtocolAction& action : actions)
      std::visit([this](auto& body) { perform(body); }, action);
    actions.clear();
  }
  pending_events_.clear();
}

void Driver::perform(action::Connect& connect) {
  monitor_->log(LogLevel::info, "connecting to " + connect.address);
  transport_->connect(connect.link, Address::parse(connect.address, "a source"));
}

void Driver::perform(action::Disconnect& disconnect) {
  transport_->close(disconnect.link, disconnect.linger);
}

void Driver::perform(action::SendMessage& send) {
  encode(send.message, encoded_);
  transport_->send(send.link, encoded_);
}

void Driver::perform(action::MapCache& request) { mapper_.start(std::move(request)); }

std::byte* Driver::linear_bytes(const action::RunPlan& run) {
  if (run.borrowed != nullptr)
    return transport_->borrow_chunk(announcement_of(run.borrowed), run.device);
  if (!run.region) return nullptr;
  return arenas_.containing(*run.region).data_for(run.device) + run.region->offset;
}

void Driver::perform(action::RunPlan& run) {
  std::byte* linear = nullptr;
  try {
    linear = linear_bytes(run);
  } catch (const Error& error) {
    pending_events_.emplace_back(event::OperationEnded{.operation = run.operation, .error = error});
    return;
  }
  executor_->start(
      {.tag = to_tag(run.operation),
       .kind = job_kind_of(run),
       .plan = std::move(run.plan),
       .chunk = run.chunk,
       .device = run.device,
       .linear = linear,
       .to_host = run.to_host,
       .packed = run.packed,
       .linear_memory = run.region ? std::optional(run.region->memory.kind) : std::nullopt});
}

void Driver::perform(action::ComputeChecksum& sum) {
  const Chunk whole = sum.plan->whole();
  executor_->start({.tag = to_tag(sum.operation),
                    .kind = Executor::JobKind::checksum,
                    .plan = std::move(sum.plan),
                    .chunk = whole,
                    .device = sum.device});
}

void Driver::perform(action::SendChunk& send) {
  chunk_traces_[to_tag(send.operation)] = Trace("transmit");
  transport_->send_chunk(send.link, send.lane, send.tag, payload(send.region),
                         to_tag(send.operation));
}

void Driver::perform(action::ReadChunk& read) {
  Payload target;
  try {
    target = payload(read.region);
  } catch (const Error& error) {
    transport_->release_chunk(announcement_of(read.announcement));
    pending_events_.emplace_back(
        event::OperationEnded{.operation = read.operation, .error = error});
    return;
  }
  chunk_traces_[to_tag(read.operation)] = Trace("read");
  transport_->read_chunk(announcement_of(read.announcement), target, to_tag(read.operation));
}

void Driver::perform(action::ReleaseChunk& release) {
  transport_->release_chunk(announcement_of(release.announcement));
}

void Driver::perform(action::Finish& finish) {
  gates_.forget(finish.id);
  monitor_->record(open_.extract(finish.id).mapped().role, finish);
  to_finish_.push_back(std::move(finish));
}

Payload Driver::payload(const ArenaRegion& region) {
  return {.buffer = &arenas_.containing(region), .offset = region.offset, .bytes = region.bytes};
}

void Driver::on_accept(LinkId link, const std::string& peer) {
  monitor_->log(LogLevel::info, concat("a connection from ", peer, " has opened"));
  dispatch(event::LinkAccepted{.link = link, .peer = peer});
}

void Driver::on_refusal(const std::string& peer, const std::string& reason) {
  monitor_->record_refusal(peer, reason);
}

void Driver::on_loss(LinkId link, const Error& cause) {
  dispatch(event::LinkLost{.link = link, .cause = cause});
}

void Driver::on_lane(const Route& route, LaneChoice choice) {
  if (!choice.reason.empty())
    monitor_->record_fallback(concat("the lane ", name_of(choice.lane)), choice.reason);
  dispatch(event::LaneOpened{.route = route, .choice = std::move(choice)});
}

void Driver::on_message(LinkId link, std::string_view message) {
  const Trace trace("protocol");
  dispatch(event::MessageArrived{.link = link, .bytes = message});
}

void Driver::on_chunk(Transport::Announcement& announcement) {
  const frame::Chunk& chunk = announcement.chunk;
  dispatch(event::ChunkAnnounced{.link = announcement.link,
                                 .lane = chunk.lane,
                                 .tag = chunk.tag,
                                 .bytes = chunk.bytes,
                                 .announcement = &announcement});
}

void Driver::on_complete(std::uint64_t operation, const std::string& failure) {
  chunk_traces_[operation] = {};
  std::optional<Error> error;
  if (!failure.empty()) error.emplace(ErrorCode::peer_lost, "a chunk was lost: " + failure);
  dispatch(event::OperationEnded{.operation = from_tag(operation), .error = std::move(error)});
}

}  // namespace kvferry::detail
