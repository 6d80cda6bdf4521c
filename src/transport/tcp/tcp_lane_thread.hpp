#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "runtime/os/doorbell.hpp"
#include "runtime/os/event_loop.hpp"
#include "runtime/os/unique_fd.hpp"
#include "transport/lane.hpp"
#include "transport/tcp/tls_stream.hpp"

namespace kvferry::detail {

/// The end of one chunk's operation, shared by the chunk's slices. Once the last pointer to it is
/// dropped, on whichever thread, it has the EventLoop call `done`.
class ChunkCompletion {
 public:
  ChunkCompletion(EventLoop& loop, Lane::Done done) : loop_(&loop), done_(std::move(done)) {}
  ~ChunkCompletion();
  ChunkCompletion(const ChunkCompletion&) = delete;
  ChunkCompletion& operator=(const ChunkCompletion&) = delete;
  ChunkCompletion(ChunkCompletion&&) = delete;
  ChunkCompletion& operator=(ChunkCompletion&&) = delete;

  void fail(const std::string& failure);

 private:
  EventLoop* loop_;
  Lane::Done done_;
  std::mutex mutex_;
  std::string failure_;
};

/// A thread that encrypts or decrypts slices of chunks, on one stream of each link. It never blocks
/// on a stream, so a peer that has stopped holds up no other. The methods only queue a command.
class TcpLaneThread {
 public:
  /// The next bytes of a stream: at least one.
  struct Slice {
    char* data = nullptr;  ///< Null to receive the bytes and throw them away.
    std::uint64_t bytes = 0;
    std::shared_ptr<ChunkCompletion> completion;
  };

  TcpLaneThread();
  /// Fails the slices that are left.
  ~TcpLaneThread();
  TcpLaneThread(const TcpLaneThread&) = delete;
  TcpLaneThread& operator=(const TcpLaneThread&) = delete;
  TcpLaneThread(TcpLaneThread&&) = delete;
  TcpLaneThread& operator=(TcpLaneThread&&) = delete;

  /// `id` names the stream in the other calls.
  void add(std::uint64_t id, std::unique_ptr<TlsStream> stream, bool sends);
  void queue(std::uint64_t id, Slice slice);
  /// Closes the stream, and fails its slices.
  void remove(std::uint64_t id);

 private:
  struct Command {
    enum class Kind : std::uint8_t { add_sending, add_receiving, queue, remove, stop };
    Kind kind;
    std::uint64_t id = 0;
    std::unique_ptr<TlsStream> stream{};
    Slice slice{};
  };

  struct OpenStream {
    std::unique_ptr<TlsStream> tls;  ///< Null once it is closed.
    bool sends = false;
    std::optional<std::string> failure{};
  };

  void post(Command command);
  void run();
  bool run_commands();
  void run_command(Command& command);
  bool move_batch(OpenStream& stream, std::deque<Slice>& slices);
  bool receive_batch(TlsStream& stream, Slice& slice);
  void fail_stream(std::uint64_t id, const std::string& failure);

  Doorbell doorbell_;
  UniqueFd epoll_;
  std::mutex mutex_;  ///< Guards `commands_`.
  std::vector<Command> commands_;
  // The rest belongs to the thread.
  std::map<std::uint64_t, OpenStream> streams_;
  std::map<std::uint64_t, std::deque<Slice>> queued_;  ///< By stream; only those that have work.
  std::vector<char> discarded_;
  std::jthread thread_;
};

}  // namespace kvferry::detail
