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

/// Links between processes, which carry ordered messages, and chunks that the receiver reads. For
/// one thread at a time. Only constructors and `register_memory` throw; other failures come back
/// through `poll`.
class Transport {
 public:
  /// A chunk that a peer has ready. It must be passed to `read_chunk` or `drop_chunk`.
  using Announcement = void*;

  /// What `poll` reports to. Its methods may call the transport.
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
    /// Once for each `send_chunk` and `read_chunk`, on a closed link too. Only now is the memory
    /// free. `failure` is empty after success.
    virtual void on_complete(std::uint64_t operation, std::string_view failure) = 0;
  };

  /// Registered memory.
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
  /// No link is open, and no operation is under way.
  [[nodiscard]] virtual bool drained() const = 0;

  /// Messages may be sent at once; they wait for the connection.
  virtual void connect(LinkId link, const Address& address) = 0;
  /// Nothing more is reported of the link. With `linger`, what was sent gets a moment to arrive.
  virtual void close(LinkId link, bool linger) = 0;
  /// Turns new peers away. The port stays bound for as long as the transport lives.
  virtual void stop_listening() = 0;
  /// Closes every link and ends their operations, reporting nothing. Registered memory may go
  /// afterwards.
  virtual void shut_down() noexcept = 0;

  /// The result is to be dropped after `shut_down`, and before the transport.
  virtual std::shared_ptr<void> register_memory(const Buffer& buffer) = 0;
  /// Whether chunks can travel between device memories without passing through the host.
  [[nodiscard]] virtual bool carries_device_memory(LinkId link) const = 0;

  /// The message may wait for others to travel with, until the next `flush` or `poll`.
  virtual void send(LinkId link, std::string_view message) = 0;
  virtual void flush() = 0;
  virtual void send_chunk(LinkId link, ChunkTag tag, const Payload& payload,
                          std::uint64_t operation) = 0;
  virtual void read_chunk(Announcement chunk, const Payload& payload, std::uint64_t operation) = 0;
  virtual void drop_chunk(Announcement chunk) = 0;

  /// Makes progress without blocking, and tells whether anything happened.
  virtual bool poll(Listener& listener) = 0;
  /// A descriptor that becomes readable on news, or nothing if `poll` must run again first.
  virtual std::optional<int> prepare_to_sleep() = 0;
  /// When `poll` must run again, even without news.
  [[nodiscard]] virtual Time deadline() const = 0;
};

}  // namespace kvferry::detail
