#include "transfer/agent/driver.hpp"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "copy/pinned_memory.hpp"
#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail {
namespace {

// A GPU rings no bell, so while it works the thread sleeps in short naps.
constexpr Duration kGpuNap = std::chrono::microseconds(50);
// A transport ends a closed link's operations by itself. This only bounds a shutdown if it should
// not.
constexpr Duration kLongestShutdown = std::chrono::seconds(5);

std::uint64_t to_tag(OperationId operation) {
  return operation.slot + (operation.role == Role::sender ? 0 : kSlots);
}

OperationId from_tag(std::uint64_t tag) {
  return {.role = tag < kSlots ? Role::sender : Role::receiver,
          .slot = static_cast<std::uint32_t>(tag % kSlots)};
}

Executor::JobKind job_kind_of(const action::RunPlan& run) {
  if (!run.region) return Executor::JobKind::direct;
  return run.operation.role == Role::sender ? Executor::JobKind::gather
                                            : Executor::JobKind::scatter;
}

}  // namespace

Driver::Driver(const ProtocolOptions& options, std::unique_ptr<Transport> transport,
               Mailbox& mailbox, Monitor& monitor)
    : mailbox_(&mailbox),
      monitor_(&monitor),
      transport_(std::move(transport)),
      maps_(options.path != Path::staged),
      exporter_(maps_),
      mapper_(mailbox.doorbell()),
      protocol_(options),
      executor_(std::in_place, contexts_, mailbox.doorbell(), kSlots),
      wire_traces_(std::size_t{2} * kSlots) {}

void Driver::run() noexcept {
  pthread_setname_np(pthread_self(), "kvferry-agent");
  prctl(PR_SET_TIMERSLACK, 1000UL);  // In ns. The default would double each nap.
  try {
    loop();
  } catch (const std::exception&) {
    abandon(current_error());
  }
  transport_->shut_down();
}

void Driver::loop() {
  Time last_activity = Clock::now();
  while (true) {
    if (step()) {
      last_activity = Clock::now();
      continue;
    }
    if (closed_at_ && open_.empty() &&
        (transport_->drained() || Clock::now() > *closed_at_ + kLongestShutdown)) {
      return;
    }
    rest(last_activity);
  }
}

bool Driver::step() {
  bool active = mailbox_->doorbell().answer();
  if (active) {
    mailbox_->take(commands_);
    for (Command& command : commands_) obey(std::move(command));
    commands_.clear();
  }
  active |= transport_->poll(*this);
  active |= poll_work();
  // After the transport, so that news that waited while this process was held up still counts.
  if (protocol_.deadline() <= Clock::now()) dispatch(event::Tick{});
  monitor_->connections = transport_->link_count();
  tell_callers();
  return active;
}

// Peers come first: a process may exit as soon as its send has ended.
void Driver::tell_callers() {
  transport_->flush();
  for (const TransferId id : to_rouse_) mailbox_->rouse(id);
  to_rouse_.clear();
  for (action::Finish& finish : to_finish_) mailbox_->finish(std::move(finish));
  to_finish_.clear();
}

void Driver::rest(Time last_activity) {
  const Time now = Clock::now();
  if (now - last_activity < spin_time()) {
    std::this_thread::yield();
    return;
  }
  const std::optional<int> descriptor = transport_->prepare_to_sleep();
  if (!descriptor) return;
  const bool napping = executor_->needs_polling() || !gates_.empty() || closed_at_;
  mailbox_->doorbell().sleep(*descriptor, std::min({protocol_.deadline(), transport_->deadline(),
                                                    napping ? now + kGpuNap : kNever}));
}

/// After a failure that leaves the protocol's state in doubt, such as running out of memory.
void Driver::abandon(const Error& error) {
  mailbox_->close();
  transport_->shut_down();
  executor_.reset();
  const Error reported(ErrorCode::system, concat("the agent has stopped: ", error.what()));
  monitor_->log(LogLevel::error, reported.what());
  mailbox_->fail_all(reported);
}

void Driver::obey(Command command) {
  Event& event = command.event;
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
  if (maps_) receive.pinned_through = gpu_that_pinned(*receive.span);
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
                                            .checksum = result.checksum});
  }
  gates_.collect(due_);
  mapper_.collect(due_);
  const bool active = !due_.empty();
  for (Event& event : due_) dispatch(std::move(event));
  due_.clear();
  return active;
}

// An action that has its answer at once leaves it in answers_, so the protocol is never re-entered.
void Driver::dispatch(Event event) {
  answers_.push_back(std::move(event));
  for (std::size_t i = 0; i < answers_.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows.
    std::vector<Action>& actions = protocol_.on(std::move(answers_[i]), Clock::now());
    monitor_->arena_bytes_in_use = protocol_.credits().in_use();
    for (Action& action : actions) std::visit([this](auto& body) { perform(body); }, action);
    actions.clear();
  }
  answers_.clear();
}

void Driver::perform(action::Connect& connect) {
  monitor_->log(LogLevel::info, "connecting to " + connect.address);
  transport_->connect(connect.link, Address::parse(connect.address, "a source"));
}

void Driver::perform(action::Disconnect& disconnect) {
  transport_->close(disconnect.link, disconnect.linger);
}

void Driver::perform(action::Say& say) {
  encode(say.message, encoded_);
  transport_->send(say.link, encoded_);
}

void Driver::perform(action::FindRoute& find) {
  const bool carries_device_memory = transport_->carries_device_memory(find.link);
  mapper_.start(std::move(find), carries_device_memory);
}

void Driver::perform(action::RunPlan& run) {
  std::byte* packed = nullptr;
  try {
    if (run.region) packed = payload(*run.region, run.chunk.size()).data;
  } catch (const Error& error) {
    answers_.emplace_back(event::OperationEnded{.operation = run.operation, .error = error});
    return;
  }
  executor_->start({.tag = to_tag(run.operation),
                    .kind = job_kind_of(run),
                    .plan = std::move(run.plan),
                    .chunk = run.chunk,
                    .device = run.device,
                    .packed = packed,
                    .to_host = run.to_host});
}

void Driver::perform(action::SumCells& sum) {
  const Chunk whole = sum.plan->whole();
  executor_->start({.tag = to_tag(sum.operation),
                    .kind = Executor::JobKind::checksum,
                    .plan = std::move(sum.plan),
                    .chunk = whole,
                    .device = sum.device});
}

void Driver::perform(action::SendChunk& send) {
  wire_traces_[to_tag(send.operation)] = Trace("transmit");
  transport_->send_chunk(send.link, send.tag, payload(send.region, send.region.bytes),
                         to_tag(send.operation));
}

void Driver::perform(action::ReadChunk& read) {
  Transport::Payload target;
  try {
    target = payload(read.region, read.region.bytes);
  } catch (const Error& error) {
    transport_->drop_chunk(read.announcement);
    answers_.emplace_back(event::OperationEnded{.operation = read.operation, .error = error});
    return;
  }
  wire_traces_[to_tag(read.operation)] = Trace("read");
  transport_->read_chunk(read.announcement, target, to_tag(read.operation));
}

void Driver::perform(action::DropChunk& drop) { transport_->drop_chunk(drop.announcement); }

void Driver::perform(action::Finish& finish) {
  gates_.forget(finish.id);
  monitor_->record(open_.extract(finish.id).mapped().role, finish);
  to_finish_.push_back(std::move(finish));
}

/// Makes the region's arena on first use.
Transport::Payload Driver::payload(const Region& region, std::uint64_t bytes) {
  const Memory memory = region.memory;
  // UCX uses the thread's current GPU, so that must stay the arena's after this call.
  if (memory.kind == Memory::Kind::device) gpu::select(memory.gpu);
  const Arena* arena = find_in(arenas_, memory);
  if (arena == nullptr) {
    const Trace trace("make arena");
    const std::uint64_t size = protocol_.credits().sizes(memory.kind).bytes;
    try {
      arena = &arenas_
                   .try_emplace(
                       memory, memory, size,
                       [this](const Buffer& buffer) { return transport_->register_memory(buffer); })
                   .first->second;
    } catch (const Error& error) {
      fail(error.code(), "no arena could be made; a smaller arena_bytes may help: ", error.what());
    }
    monitor_->arena_bytes += size;
  }
  return {.data = arena->address(region, bytes),
          .bytes = bytes,
          .memory = memory,
          .registration = arena->registration()};
}

void Driver::on_accept(LinkId link, std::string_view peer) {
  monitor_->log(LogLevel::info, concat("a connection from ", peer, " has opened"));
  dispatch(event::LinkAccepted{.link = link, .peer = std::string(peer)});
}

void Driver::on_loss(LinkId link, std::string_view reason) {
  dispatch(event::LinkLost{.link = link, .reason = std::string(reason)});
}

void Driver::on_message(LinkId link, std::string_view message) {
  const Trace trace("protocol");
  dispatch(event::MessageArrived{.link = link, .bytes = message});
}

void Driver::on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes,
                      Transport::Announcement chunk) {
  dispatch(event::ChunkAnnounced{.link = link, .tag = tag, .bytes = bytes, .announcement = chunk});
}

void Driver::on_complete(std::uint64_t operation, std::string_view failure) {
  wire_traces_[operation] = {};
  std::optional<Error> error;
  if (!failure.empty())
    error.emplace(ErrorCode::peer_lost, concat("a chunk was lost (", failure, ")"));
  dispatch(event::OperationEnded{.operation = from_tag(operation), .error = std::move(error)});
}

}  // namespace kvferry::detail
