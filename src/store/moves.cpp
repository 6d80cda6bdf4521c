#include "store/moves.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "copy/cpu/run_plan.hpp"
#include "copy/host_plan.hpp"
#include "runtime/context_pool.hpp"
#include "runtime/outcome.hpp"
#include "runtime/trace.hpp"
#include "store/need.hpp"
#include "store/page_plan.hpp"

namespace kvferry::detail::store {
namespace {

/// All restores to one GPU share a stream. So the first one's layers come at the link's full
/// speed, they never take more SMs than one does, and one word can tell how far all have come.
struct RestoreStream {
  explicit RestoreStream(int gpu)
      : context(gpu),
        signal{.word = new (context.pinned(sizeof(std::uint32_t))) std::uint32_t{0}} {}

  /// Call within that GPU's scope. Never destroyed, as its word must not be.
  static RestoreStream& of(int gpu) {
    static std::mutex mutex;
    static auto& all = *new std::map<int, RestoreStream>;
    const std::scoped_lock lock(mutex);
    return all.try_emplace(gpu, gpu).first->second;
  }

  std::mutex mutex;
  Context context;
  Signal signal;
};

/// What a put and a restore have in common: a gate, a ticket, and one ending.
class Move : public Job {
 public:
  Move(const Mover& mover, SpanPtr span, Stream stream, bool put,
       std::shared_ptr<Progress> progress)
      : mover_(mover),
        span_(std::move(span)),
        progress_(std::move(progress)),
        gate_(ContextPool::shared().mark(device(), stream, put ? "a put" : "a restore")),
        put_(put),
        trace_(put ? "put" : "restore"),
        outcome_(std::make_shared<Outcome>([cause = cause_](ErrorCode code) { cause->store(code); },
                                           progress_)) {
    if (device().is_gpu()) mover.pinner->start(device().index);
  }

  [[nodiscard]] Handle handle() const { return Handle(outcome_); }

  bool advance(bool closing) noexcept final {
    if (closing) cause_->store(ErrorCode::cancelled);
    std::optional<Error> error;
    try {
      if (!proceed()) return false;
    } catch (const std::exception&) {
      error = current_error();
    }
    end(std::move(error));
    return true;
  }

  void end(std::optional<Error> error) noexcept {
    try {
      if (ticket_ != 0) mover_.directory->finish(ticket_, !error);
    } catch (const std::exception&) {
      if (!error) error = current_error();
    }
    if (!error) stats_.bytes = pages_.plan.payload_bytes();
    if (stats_.bytes > 0) stats_.path = "store";
    stats_.total_seconds = seconds(Clock::now() - start_);
    stats_.move_seconds = stats_.total_seconds - stats_.wait_seconds;
    outcome_->finish(std::move(stats_), std::move(error));
  }

 protected:
  /// Returns whether it is complete. If it throws, nothing of it is still running.
  virtual bool proceed() = 0;

  [[nodiscard]] Device device() const { return span_->cache->device; }
  [[nodiscard]] bool cancelled() const { return cause_->load() != kGoOn; }

  void throw_if_cancelled() const {
    if (!cancelled()) return;
    const ErrorCode cause = cause_->load();
    fail(cause, put_ ? "the put " : "the restore ",
         cause == ErrorCode::timeout ? "did not end before the wait expired" : "was cancelled");
  }

  /// Whether the caller's stream has come to the call.
  bool pass_gate() {
    throw_if_cancelled();
    if (gate_ && !gpu::reached(gate_->event())) return false;
    stats_.wait_seconds = seconds(Clock::now() - start_);
    return true;
  }

  void accept(const Grant& grant) {
    ticket_ = grant.ticket;
    const Directory& directory = *mover_.directory;
    pages_ = plan_pages(*span_, grant.extents, put_, directory.pool(), directory.page_tokens());
  }

  void pin() const {
    for (const Range part : pages_.parts) {
      throw_if_cancelled();
      mover_.pinner->pin(part);
    }
  }

  void run_on_cpu() {
    ++stats_.launches;
    const bool whole = cpu::run_by_layer(pages_.plan, [&](std::uint32_t layers) {
      if (progress_) progress_->report(layers);
      return !cancelled();
    });
    if (!whole) throw_if_cancelled();
  }

  /// Call within the GPU's scope.
  void enqueue(Stream stream, Signal signal) {
    try {
      enqueue_host_plan(pages_.plan,
                        {.gpu = device().index,
                         .direction = put_ ? Direction::to_host : Direction::to_gpu,
                         .stream = stream,
                         .policy = mover_.policy},
                        signal, stats_);
    } catch (const std::exception&) {
      gpu::synchronize(stream);
      throw;
    }
  }

  Mover mover_;
  SpanPtr span_;
  std::shared_ptr<Progress> progress_;
  ContextPool::Lease gate_;
  PagePlan pages_;
  Stats stats_;

 private:
  static constexpr ErrorCode kGoOn = ErrorCode::system;

  bool put_;
  Trace trace_;
  Time start_ = Clock::now();
  std::uint64_t ticket_ = 0;
  std::shared_ptr<std::atomic<ErrorCode>> cause_ = std::make_shared<std::atomic<ErrorCode>>(kGoOn);
  std::shared_ptr<Outcome> outcome_;
};

/// It claims its cells only once it can write them, so that it keeps no other rank waiting.
class Put final : public Move {
 public:
  Put(const Mover& mover, SpanPtr span, Stream stream, Selection selection, PageKeys keys)
      : Move(mover, std::move(span), stream, true, nullptr),
        selection_(std::move(selection)),
        keys_(std::move(keys)) {}

 private:
  bool proceed() override {
    if (!pass_gate()) return false;
    const Grant grant = mover_.directory->begin_put(selection_, keys_);
    accept(grant);
    if (!grant.extents.empty()) copy();
    if (grant.dropped_pages > 0) {
      stats_.reason += concat(stats_.reason.empty() ? "" : "; ", "there was no room for the last ",
                              grant.dropped_pages, " pages");
    }
    return true;
  }

  void copy() {
    if (!device().is_gpu()) {
      run_on_cpu();
      return;
    }
    pin();
    const gpu::BesideCaptures relaxed;
    const gpu::DeviceScope scope(device().index);
    const ContextPool::Lease context = ContextPool::shared().acquire(device().index);
    enqueue(context->stream(), {});
    gpu::synchronize(context->stream());
  }

  Selection selection_;
  PageKeys keys_;
};

class Restore final : public Move {
 public:
  Restore(const Mover& mover, const SpanPtr& span, Stream stream, std::vector<int> layers)
      : Move(mover, span, stream, false, std::make_shared<Progress>(std::move(layers))) {}

  /// On the caller's thread. Where it can, it launches at once, behind the caller's stream: that
  /// stream can then wait for layers while the caller runs ahead.
  void begin(const Grant& grant) {
    accept(grant);
    const auto is_pinned = [&](Range part) { return mover_.pinner->is_pinned(part); };
    if (device().is_gpu() && std::ranges::all_of(pages_.parts, is_pinned)) launch();
  }

 private:
  bool proceed() override {
    if (launched_) return has_landed();
    if (device().is_gpu()) {
      pin();
      launch();
      return false;
    }
    if (!pass_gate()) return false;
    run_on_cpu();
    return true;
  }

  void launch() {
    const gpu::BesideCaptures relaxed;
    const gpu::DeviceScope scope(device().index);
    RestoreStream& shared = RestoreStream::of(device().index);
    const std::scoped_lock lock(shared.mutex);
    stream_ = shared.context.stream();
    if (gate_) gpu::wait(stream_, gate_->event());
    const Signal signal = shared.signal;
    shared.signal.base += static_cast<std::uint32_t>(pages_.plan.layers().size());
    enqueue(stream_, signal);
    progress_->follow(signal, device().index);
    launched_ = true;
    checked_ = Clock::now();
  }

  // It watches the word, since a call to the driver would compete with the model's launches.
  bool has_landed() {
    if (progress_->reached(std::numeric_limits<int>::max())) return true;
    if (Clock::now() - checked_ < std::chrono::milliseconds(20)) return false;
    checked_ = Clock::now();
    const gpu::BesideCaptures relaxed;
    const gpu::DeviceScope scope(device().index);
    gpu::idle(stream_);  // Throws if the GPU has failed.
    return false;
  }

  bool launched_ = false;
  Stream stream_;
  Time checked_;
};

Handle nothing_to_do() {
  const auto outcome = std::make_shared<Outcome>([](ErrorCode) {});
  outcome->finish({}, std::nullopt);
  return Handle(outcome);
}

/// Those of which this rank has any cell.
std::vector<int> layers_of(const SpanData& span) {
  std::vector<int> layers;
  for (std::size_t plane = 0; plane < span.planes.size(); ++plane) {
    if (span.deal(plane).local(span.rows(plane)).size() == 0) continue;
    const std::vector<int> before = std::exchange(layers, {});
    std::ranges::set_union(before, span.planes[plane].layers, std::back_inserter(layers));
  }
  return layers;
}

}  // namespace

Handle start_put(const Mover& mover, Lane& lane, const SpanPtr& span, const PageKeys& keys,
                 Stream stream) {
  const Directory& directory = *mover.directory;
  Selection selection = selection_of(*span);
  if (selection.spec.planes.empty()) return nothing_to_do();
  require_puttable(selection, keys, directory.page_tokens(), directory.pool().bytes());
  auto put = std::make_unique<Put>(mover, span, stream, std::move(selection), keys);
  Handle handle = put->handle();
  lane.post(std::move(put));
  return handle;
}

Handle start_restore(const Mover& mover, Lane& lane, const SpanPtr& span, const Hit& hit,
                     Stream stream) {
  require_writable(*span);
  if (span->tokens.stop == 0 || span->bytes == 0) return nothing_to_do();
  auto restore = std::make_unique<Restore>(mover, span, stream, layers_of(*span));
  Handle handle = restore->handle();
  const Grant grant = mover.directory->begin_restore(selection_of(*span), hit);
  try {
    restore->begin(grant);
  } catch (const std::exception&) {
    restore->end(current_error());
    return handle;
  }
  lane.post(std::move(restore));
  return handle;
}

}  // namespace kvferry::detail::store
