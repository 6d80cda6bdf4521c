#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/buffer.hpp"
#include "runtime/clock.hpp"
#include "transport/address.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {

/// The interface to the network. A link carries ordered messages both ways, and chunks that the
/// sender announces and the receiver reads.
///
/// Use a transport from one thread at a time. Only constructors and `register_memory` throw; `poll`
/// reports all other failures.
class Transport {
 public:
  /// Refers to a chunk that a peer has ready. Each announcement must be passed to `read_chunk` or
  /// `drop_chunk`.
  using Announcement = void*;

  /// Receives the callbacks of `poll`. A callback may call the transport.
  class Listener {
   public:
    Listener() = default;
    virtual ~Listener() = default;
    Listener(const Listener&) = delete;
    Listener& operator=(const Listener&) = delete;
    Listener(Listener&&) = delete;
    Listener& operator=(Listener&&) = delete;

    virtual void on_accept(LinkId link, std::string_view peer) = 0;
    /// The link is gone; there is no need to close it.
    virtual void on_loss(LinkId link, std::string_view reason) = 0;
    virtual void on_message(LinkId link, std::string_view message) = 0;
    virtual void on_chunk(LinkId link, ChunkTag tag, std::uint64_t bytes, Announcement chunk) = 0;
    /// Called once for each `send_chunk` and `read_chunk`, even if the link has closed. The
    /// payload's memory is in use until this call. `failure` is empty after success.
    virtual void on_complete(std::uint64_t operation, std::string_view failure) = 0;
  };

  /// The source or the target of a chunk, within registered memory.
  struct Payload {
    std::byte* data = nullptr;
    std::uint64_t bytes = 0;
    Memory memory;
    void* registration = nullptr;
  };

  Transport() = default;
  virtual ~Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  Transport(Transport&&) = delete;
  Transport& operator=(Transport&&) = delete;

  [[nodiscard]] virtual const std::string& address() const = 0;
  [[nodiscard]] virtual std::size_t link_count() const = 0;
  /// Whether no link is open and no operation is under way.
  [[nodiscard]] virtual bool drained() const = 0;

  /// Returns at once. Messages that are sent before the link is up are queued.
  virtual void connect(LinkId link, const Address& address) = 0;
  /// After this call, only completions are reported for the link. With `linger`, messages that were
  /// already sent get a moment to arrive.
  virtual void close(LinkId link, bool linger) = 0;
  /// Rejects new connections. The port stays bound for as long as the transport lives.
  virtual void stop_listening() = 0;
  /// Closes every link and ends all operations, without callbacks. Registered memory may be freed
  /// afterwards.
  virtual void shut_down() noexcept = 0;

  /// Destroy the returned registration after `shut_down`, and before the transport.
  virtual std::shared_ptr<void> register_memory(const Buffer& buffer) = 0;
  /// Whether chunks can travel between device memories without passing through the host.
  [[nodiscard]] virtual bool carries_device_memory(LinkId link) const = 0;

  /// The transport may hold the message back for batching, until the next `flush` or `poll`.
  virtual void send(LinkId link, std::string_view message) = 0;
  virtual void flush() = 0;
  virtual void send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                          std::uint64_t operation) = 0;
  virtual void read_chunk(Announcement chunk, const Payload& payload, std::uint64_t operation) = 0;
  virtual void drop_chunk(Announcement chunk) = 0;

  /// Makes progress without blocking, and returns whether anything happened.
  virtual bool poll(Listener& listener) = 0;
  /// A file descriptor that becomes readable when there is something to poll, or nothing if `poll`
  /// must run again before the caller sleeps.
  virtual std::optional<int> prepare_to_sleep() = 0;
  /// When `poll` must run again, even if the descriptor stays unreadable.
  [[nodiscard]] virtual Time deadline() const = 0;
};

}  // namespace kvferry::detail
