#include "transport/tcp/tls_stream.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kFirstInputBufferBytes = 16U << 10U;
constexpr std::size_t kMaxIdleOutputBytes = 1U << 20U;
// RFC 8446 allows about 360 GB under one AES-GCM key, and OpenSSL leaves it to us to count.
constexpr std::uint64_t kMaxBytesUnderKey = std::uint64_t{64} << 30U;

/// Whether a handshake has failed with `error` because the keys differ. OpenSSL's releases answer a
/// wrong key with different alerts.
bool means_wrong_key(unsigned long error) {
  const int reason = ERR_GET_REASON(error);
  return reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
         reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER;
}

}  // namespace

TlsStream::TlsStream(const TlsContext& context, Socket socket, Side side)
    : socket_(std::move(socket)),
      input_(kFirstInputBufferBytes),
      ssl_(SSL_new(context.native()), SSL_free) {
  BIO* buffers = ssl_ ? BIO_new(buffer_method()) : nullptr;
  require_openssl(buffers != nullptr, "make a connection");
  BIO_set_data(buffers, this);
  SSL_set_bio(ssl_.get(), buffers, buffers);
  if (side == Side::client) {
    // No authority is trusted, so a server that shows a certificate in place of the key fails.
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(ssl_.get());
  } else {
    SSL_set_accept_state(ssl_.get());
  }
}

const BIO_METHOD* TlsStream::buffer_method() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "kvferry");
    require_openssl(made != nullptr, "make a connection");
    BIO_meth_set_read_ex(made, take_input);
    BIO_meth_set_write_ex(made, add_output);
    BIO_meth_set_ctrl(made, [](BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
      return command == BIO_CTRL_FLUSH ? 1L : 0L;
    });
    return made;
  }();
  return method;
}

int TlsStream::take_input(BIO* bio, char* to, std::size_t capacity, std::size_t* taken) noexcept {
  auto& self = *static_cast<TlsStream*>(BIO_get_data(bio));
  BIO_clear_retry_flags(bio);
  try {
    require(self.bytes_taken_ <= self.input_limit_, "it has sent too much before its first frame");
    if (self.input_start_ == self.input_stop_) {
      self.input_stop_ = self.socket_.receive(self.input_);
      self.input_start_ = 0;
    }
  } catch (const std::exception&) {
    self.buffer_error_ = current_error();
    return 0;
  }
  *taken = std::min(capacity, self.input_stop_ - self.input_start_);
  std::memcpy(to, self.input_.data() + self.input_start_, *taken);
  self.input_start_ += *taken;
  self.bytes_taken_ += *taken;
  if (*taken == 0) BIO_set_retry_read(bio);
  return *taken == 0 ? 0 : 1;
}

int TlsStream::add_output(BIO* bio, const char* from, std::size_t bytes,
                          std::size_t* added) noexcept {
  auto& self = *static_cast<TlsStream*>(BIO_get_data(bio));
  try {
    self.output_.append(from, bytes);
  } catch (const std::exception&) {
    self.buffer_error_ = current_error();
    return 0;
  }
  *added = bytes;
  return 1;
}

void TlsStream::check_failure(int result) {
  if (SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ) return;
  const bool wrong_key = SSL_is_init_finished(ssl_.get()) == 0 && means_wrong_key(ERR_peek_error());
  const std::string reason = take_openssl_error();
  if (buffer_error_) throw Error(*buffer_error_);
  require_match(!wrong_key, "the two agents' secrets differ");
  fail(ErrorCode::peer_lost,
       "the peer is no agent of this release, or the connection was tampered ",
       "with (TLS: ", reason, ")");
}

bool TlsStream::handshake() {
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  if (result != 1) {
    check_failure(result);
    return false;
  }
  require_match(greeted_with_secret(), "the peer has not proved the secret");
  return true;
}

// OpenSSL counts a handshake with a pre-shared key as the reuse of a session.
bool TlsStream::greeted_with_secret() const { return SSL_session_reused(ssl_.get()) == 1; }

std::size_t TlsStream::read(std::span<char> bytes) {
  std::size_t count = 0;
  ERR_clear_error();
  const int result = SSL_read_ex(ssl_.get(), bytes.data(), bytes.size(), &count);
  if (result != 1) check_failure(result);
  return count;
}

void TlsStream::write(std::span<const char> bytes) {
  bytes_under_key_ += bytes.size();
  if (bytes_under_key_ > kMaxBytesUnderKey) {
    require_openssl(SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1, "change keys");
    bytes_under_key_ = bytes.size();
  }
  std::size_t count = 0;
  ERR_clear_error();
  const int result = SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &count);
  if (result != 1) check_failure(result);
  require_openssl(result == 1, "encrypt");
}

bool TlsStream::flush() {
  if (unsent_bytes() == 0) return true;
  output_start_ += socket_.send(std::span(output_).subspan(output_start_));
  // Drop what was sent once that costs no more than sending it did.
  if (output_start_ >= unsent_bytes()) output_.erase(0, std::exchange(output_start_, 0));
  if (output_.empty() && output_.capacity() > kMaxIdleOutputBytes) output_.shrink_to_fit();
  return output_.empty();
}

}  // namespace kvferry::detail
