#include "transport/tcp/tls_context.hpp"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>

#include <string_view>

#include "runtime/require.hpp"

namespace kvferry::detail {
namespace {

// These are part of the wire format.
constexpr std::string_view kKeyIdentity = "kvferry";
constexpr std::string_view kKeySalt = "kvferry agent";
constexpr int kKeyIterations = 100'000;
constexpr const char* kCipherSuite = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherSuiteId{0x13, 0x01};

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

// Whoever records a handshake can test guesses of the secret against it, so use a slow hash.
TlsContext::Key derive_key(const std::string& secret) {
  TlsContext::Key key{};
  if (secret.empty()) return key;
  require_openssl(
      PKCS5_PBKDF2_HMAC(secret.data(), static_cast<int>(secret.size()), bytes_of(kKeySalt),
                        kKeySalt.size(), kKeyIterations, EVP_sha256(), key.size(), key.data()) == 1,
      "derive a key from the secret");
  return key;
}

/// OpenSSL takes a pre-shared key in the form of a session. Returns null on failure.
SSL_SESSION* make_session(SSL* ssl) {
  const auto& key =
      *static_cast<const TlsContext::Key*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)));
  const SSL_CIPHER* cipher = SSL_CIPHER_find(ssl, kCipherSuiteId.data());
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr && cipher != nullptr &&
      SSL_SESSION_set1_master_key(session, key.data(), key.size()) == 1 &&
      SSL_SESSION_set_cipher(session, cipher) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

int supply_client_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity,
                      std::size_t* identity_bytes, SSL_SESSION** session) {
  *identity = bytes_of(kKeyIdentity);
  *identity_bytes = kKeyIdentity.size();
  *session = make_session(ssl);
  return *session == nullptr ? 0 : 1;
}

int supply_server_key(SSL* ssl, const unsigned char* identity, std::size_t identity_bytes,
                      SSL_SESSION** session) {
  const std::string_view named(reinterpret_cast<const char*>(identity), identity_bytes);
  *session = named == kKeyIdentity ? make_session(ssl) : nullptr;
  return *session == nullptr ? 0 : 1;
}

}  // namespace

TlsContext::TlsContext(const std::string& secret)
    : has_secret_(!secret.empty()),
      key_(derive_key(secret)),
      context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  SSL_CTX* context = context_.get();
  require_openssl(
      context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_ciphersuites(context, kCipherSuite) == 1 &&
          SSL_CTX_set_num_tickets(context, 0) == 1 && SSL_CTX_set_app_data(context, &key_) == 1,
      "set up TLS 1.3");
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_psk_use_session_callback(context, supply_client_key);
  SSL_CTX_set_psk_find_session_callback(context, supply_server_key);
}

void require_openssl(bool succeeded, const char* doing) {
  if (!succeeded) fail(ErrorCode::system, "OpenSSL could not ", doing, ": ", take_openssl_error());
}

std::string take_openssl_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason == nullptr ? "no cause was given" : reason;
}

}  // namespace kvferry::detail
