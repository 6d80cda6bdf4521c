#pragma once

#include <openssl/bio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transport/tcp/socket.hpp"
#include "transport/tcp/tls_context.hpp"

namespace kvferry::detail {

/// An encrypted stream of bytes on a socket, for one thread at a time. No call blocks. After a call
/// has thrown, the stream is of no further use.
///
/// A TLS record holds at most 16 KiB, and a system call for each would halve the speed. So records
/// pass through buffers, which are sent and received in larger batches.
class TlsStream {
 public:
  enum class Side : std::uint8_t { client, server };

  TlsStream(const TlsContext& context, Socket socket, Side side);
  ~TlsStream() = default;
  TlsStream(const TlsStream&) = delete;
  TlsStream& operator=(const TlsStream&) = delete;
  TlsStream(TlsStream&&) = delete;
  TlsStream& operator=(TlsStream&&) = delete;

  [[nodiscard]] const Socket& socket() const { return socket_; }

  /// Goes on with the handshake, and returns whether the peer has proved the secret. Throws
  /// `mismatch` if the secrets differ. Call `flush` afterwards, even after an error.
  bool handshake();
  /// For a server: whether the client's first message was made with the secret. It may be a replay.
  [[nodiscard]] bool greeted_with_secret() const;

  /// Returns the bytes read, or 0 if none have arrived.
  std::size_t read(std::span<char> bytes);
  /// Encrypts all of `bytes` into the buffer.
  void write(std::span<const char> bytes);
  /// Sends as much of the buffer as the socket takes, and returns whether that was all.
  bool flush();
  [[nodiscard]] std::size_t unsent_bytes() const { return output_.size() - output_start_; }

  /// Until this call, a stream takes only enough input for a handshake and one record. OpenSSL
  /// would otherwise go on reading for as long as a stranger sends records that hold no data.
  void lift_input_limit() { input_limit_ = ~std::uint64_t{0}; }
  /// Raises the most bytes that one system call receives.
  void enlarge_input_buffer(std::size_t bytes) { input_.resize(bytes); }

 private:
  static const BIO_METHOD* buffer_method();
  static int take_input(BIO* bio, char* to, std::size_t capacity, std::size_t* taken) noexcept;
  static int add_output(BIO* bio, const char* from, std::size_t bytes, std::size_t* added) noexcept;
  /// For a call of OpenSSL that did not succeed: returns if it only lacks input.
  void check_failure(int result);

  Socket socket_;
  std::vector<char> input_;
  std::size_t input_start_ = 0;
  std::size_t input_stop_ = 0;
  std::uint64_t bytes_taken_ = 0;
  std::uint64_t input_limit_ = 48U << 10U;
  std::string output_;
  std::size_t output_start_ = 0;
  std::uint64_t bytes_under_key_ = 0;
  std::optional<Error> buffer_error_;  ///< An exception must not pass through OpenSSL.
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
};

}  // namespace kvferry::detail
