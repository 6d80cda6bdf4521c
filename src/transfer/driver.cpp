#include "transfer/driver.hpp"

#include <pthread.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "runtime/cpu/thread_pool.hpp"

namespace kvferry::detail {
namespace {

// A GPU rings no bell, so while it works the thread sleeps in short naps.
constexpr Duration kGpuNap = std::chrono::microseconds(50);
// UCX ends a closed link's operations by itself. This only bounds a shutdown if it should not.
constexpr Duration kLongestShutdown = std::chrono::seconds(5);
constexpr std::uint32_t kSlots = kChunkSlots + kDirectSlots;

std::uint64_t to_tag(OperationId operation) {
  return operation.slot + (operation.role == Role::sender ? 0 : kSlots);
}

OperationId from_tag(std::uint64_t tag) {
  return {.role = tag < kSlots ? Role::sender : Role::receiver,
          .slot = static_cast<std::uint32_t>(tag % kSlots)};
}

const char* phase_of(const action::RunPlan& run) {
  if (!run.region) return "direct";
  return run.operation.role == Role::sender ? "gather" : "scatter";
}

}  // namespace

Driver::Driver(const ProtocolOptions& options, const Address& listen, const UcxOptions& ucx,
               Shared shared)
    : shared_(shared),
      share_caches_(options.path != Path::staged),
      transport_(listen, ucx),
      protocol_(options),
      executor_(std::in_place, *shared.contexts, shared.mailbox->doorbell(), kSlots),
      wire_traces_(std::size_t{2} * kSlots) {}

void Driver::run() noexcept {
  pthread_setname_np(pthread_self(), "kvferry-agent");
  try {
    loop();
  } catch (const std::exception&) {
    abandon(current_error());
  }
  transport_.shut_down();
}

void Driver::loop() {
  Time last_activity = Clock::now();
  while (true) {
    if (step()) {
      last_activity = Clock::now();
      continue;
    }
    if (closed_at_ && open_.empty() &&
        (transport_.drained() || Clock::now() > *closed_at_ + kLongestShutdown)) {
      return;
    }
    rest(last_activity);
  }
}

bool Driver::step() {
  bool active = shared_.mailbox->doorbell().answer();
  if (active) {
    shared_.mailbox->take(commands_);
    for (Command& command : commands_) obey(std::move(command));
    commands_.clear();
  }
  active |= transport_.poll(*this);
  active |= poll_executor();
  active |= poll_markers();
  // After the transport, so that news that waited while this process was held up still counts.
  if (protocol_.deadline() <= Clock::now()) dispatch(event::Tick{});
  shared_.gauges->connections = transport_.link_count();
  return active;
}

void Driver::rest(Time last_activity) {
  const Time now = Clock::now();
  if (now - last_activity < spin_time()) {
    std::this_thread::yield();
    return;
  }
  const std::optional<int> descriptor = transport_.prepare_to_sleep();
  if (!descriptor) return;
  const bool napping = executor_->needs_polling() || !markers_.empty() || closed_at_;
  shared_.mailbox->doorbell().sleep(
      *descriptor,
      std::min({protocol_.deadline(), transport_.deadline(), napping ? now + kGpuNap : kNever}));
}

/// After a failure that leaves the protocol's state in doubt, such as running out of memory.
void Driver::abandon(const Error& error) {
  shared_.mailbox->close();
  transport_.shut_down();
  executor_.reset();
  const Error reported(ErrorCode::system, concat("the agent has stopped: ", error.what()));
  for (auto& [id, open] : open_) open.outcome->finish({}, reported);
  std::vector<Command> unread;
  shared_.mailbox->take(unread);
  for (const auto* commands : {&commands_, &unread}) {
    for (const Command& command : *commands) {
      if (command.outcome) command.outcome->finish({}, reported);
    }
  }
}

void Driver::obey(Command command) {
  const auto track = [&](TransferId id, const char* name, std::optional<std::string> key) {
    open_[id] = {.outcome = std::move(command.outcome),
                 .received_key = std::move(key),
                 .trace = Trace(name)};
    if (command.marker) markers_[id] = std::move(command.marker);
  };
  if (auto* send = std::get_if<event::Send>(&command.event)) {
    track(send->id, "send", {});
    send->exported = export_of(send->span->cache);
  } else if (const auto* receive = std::get_if<event::Receive>(&command.event)) {
    track(receive->id, "receive", receive->key);
  } else if (std::holds_alternative<event::Close>(command.event)) {
    closed_at_ = Clock::now();
    transport_.stop_listening();
  }
  dispatch(std::move(command.event));
}

std::shared_ptr<const Export> Driver::export_of(const CachePtr& cache) {
  if (const Exported* known = find_in(exports_, cache->id)) return known->exported;
  std::erase_if(exports_, [](const auto& entry) { return entry.second.cache.expired(); });
  auto exported = std::make_shared<Export>(
      share_caches_ ? export_cache(cache) : withheld_cache("the source's path is \"staged\""));
  exports_[cache->id] = {.cache = cache, .exported = exported};
  return exported;
}

bool Driver::poll_markers() {
  bool active = false;
  for (auto marker = markers_.begin(); marker != markers_.end();) {
    const TransferId id = marker->first;
    Event news = event::StreamReached{id};
    try {
      if (!gpu::reached(marker->second->event())) {
        ++marker;
        continue;
      }
    } catch (const Error& error) {
      news = event::Cancel{.id = id, .cause = error};
    }
    markers_.erase(marker);
    dispatch(std::move(news));
    marker = markers_.upper_bound(id);
    active = true;
  }
  return active;
}

bool Driver::poll_executor() {
  results_.clear();
  executor_->collect(results_);
  for (Executor::Result& result : results_) {
    dispatch(
        event::OperationEnded{.operation = from_tag(result.tag), .error = std::move(result.error)});
  }
  return !results_.empty();
}

// An action that has its answer at once leaves it in answers_, so the protocol is never re-entered.
void Driver::dispatch(Event event) {
  answers_.push_back(std::move(event));
  for (std::size_t i = 0; i < answers_.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows.
    std::vector<Action>& actions = protocol_.on(std::move(answers_[i]), Clock::now());
    shared_.gauges->arena_bytes_in_use = protocol_.credits().in_use();
    for (Action& action : actions) std::visit([this](auto& body) { perform(body); }, action);
    actions.clear();
  }
  answers_.clear();
}

void Driver::perform(action::Connect& connect) {
  transport_.connect(connect.link, Address::parse(connect.address, "a source"));
}

void Driver::perform(action::Disconnect& disconnect) {
  transport_.close(disconnect.link, disconnect.linger);
}

void Driver::perform(action::Say& say) {
  encode(say.message, encoded_);
  transport_.send(say.link, encoded_);
}

void Driver::perform(action::FindRoute& find) {
  event::RouteFound route{.link = find.link,
                          .cache = find.cache,
                          .reader = find.reader,
                          .mapping = {},
                          .obstacle = {},
                          .carries_device_memory = transport_.carries_device_memory(find.link)};
  try {
    if (find.exported) route.mapping = import_cache(*find.described, *find.exported, find.reader);
  } catch (const Error& error) {
    route.obstacle = error.what();
  }
  answers_.emplace_back(std::move(route));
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
                    .name = phase_of(run),
                    .plan = std::move(run.plan),
                    .chunk = run.chunk,
                    .device = run.device,
                    .packed = packed});
}

void Driver::perform(action::SendChunk& send) {
  wire_traces_[to_tag(send.operation)] = Trace("transmit");
  transport_.send_chunk(send.link, send.tag, payload(send.region, send.region.bytes),
                        to_tag(send.operation));
}

void Driver::perform(action::ReadChunk& read) {
  UcxTransport::Payload target;
  try {
    target = payload(read.region, read.region.bytes);
  } catch (const Error& error) {
    transport_.drop_chunk(read.announcement);
    answers_.emplace_back(event::OperationEnded{.operation = read.operation, .error = error});
    return;
  }
  wire_traces_[to_tag(read.operation)] = Trace("read");
  transport_.read_chunk(read.announcement, target, to_tag(read.operation));
}

void Driver::perform(action::DropChunk& drop) { transport_.drop_chunk(drop.announcement); }

void Driver::perform(action::Finish& finish) {
  const Open open = std::move(open_.extract(finish.id).mapped());
  markers_.erase(finish.id);
  if (open.received_key) shared_.mailbox->receive_ended(*open.received_key);
  open.outcome->finish(std::move(finish.stats), std::move(finish.error));
}

/// Makes the region's arena on first use.
UcxTransport::Payload Driver::payload(const Region& region, std::uint64_t bytes) {
  const Memory memory = region.memory;
  // UCX uses the thread's current GPU, so that must stay the arena's after this call.
  if (memory.kind == Memory::Kind::device) gpu::select(memory.gpu);
  const Arena* arena = find_in(arenas_, memory);
  if (arena == nullptr) {
    const Trace trace("make arena");
    const std::uint64_t size = protocol_.credits().sizes(memory.kind).bytes;
    try {
      arena = &arenas_
                   .try_emplace(memory, memory, size,
                                [this](const Buffer& buffer) {
                                  return transport_.ucx().register_memory(buffer);
                                })
                   .first->second;
    } catch (const Error& error) {
      fail(error.code(), "no arena could be made; a smaller arena_bytes may help: ", error.what());
    }
    shared_.gauges->arena_bytes += size;
  }
  return {.data = arena->address(region, bytes),
          .bytes = bytes,
          .memory = memory,
          .registration = arena->registration()};
}

void Driver::on_accept(LinkId link, std::string_view peer) {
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
                      UcxTransport::Announcement chunk) {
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
