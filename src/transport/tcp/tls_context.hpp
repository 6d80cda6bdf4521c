#pragma once

#include <openssl/types.h>

#include <array>
#include <memory>
#include <string>

namespace kvferry::detail {

/// An agent's settings for TLS 1.3. Both ends prove the secret as a pre-shared key, and agree on
/// fresh keys by Diffie-Hellman. There are no certificates, no session tickets and no early data,
/// so a recorded handshake is of no use.
class TlsContext {
 public:
  using Key = std::array<unsigned char, 32>;

  /// An empty secret gives a key that anyone knows.
  explicit TlsContext(const std::string& secret);
  ~TlsContext() = default;
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  TlsContext(TlsContext&&) = delete;
  TlsContext& operator=(TlsContext&&) = delete;

  [[nodiscard]] bool has_secret() const { return has_secret_; }
  [[nodiscard]] SSL_CTX* native() const { return context_.get(); }

 private:
  bool has_secret_;
  Key key_;
  std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context_;
};

/// Throws with OpenSSL's message unless a call of OpenSSL `succeeded`.
void require_openssl(bool succeeded, const char* doing);
/// The text for the oldest error in this thread's queue of OpenSSL's errors. Empties the queue.
std::string take_openssl_error();

}  // namespace kvferry::detail
