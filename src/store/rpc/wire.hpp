// The messages between a RemoteService and the server.
//
// A connection opens with the magic, the version and a StoreHello. Each later request is a
// StoreCall and its arguments. A reply is 0 and the result, or 1 and an error's code and message.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "store/schema/fields.hpp"
#include "store/schema/store_service.hpp"

namespace kvferry::detail::store {

constexpr std::uint32_t kWireMagic = 0x7473766B;
/// Appending a field to a struct does not change the version.
constexpr std::uint32_t kWireVersion = 2;
constexpr Encoding kWireEncoding = Encoding::extensible;

/// The methods of StoreService. The values are part of the wire format.
enum class StoreCall : std::uint8_t {
  peek,
  lookup,
  release,
  begin_put,
  begin_restore,
  finish,
  flush,
  stats,
  purge,
  usage,
  events,
  await_purges
};

/// The first message on a connection. A client has one connection for each call that it makes at
/// once. They all share one session, which is one LocalService in the server.
struct StoreHello {
  std::uint64_t store = 0;    ///< 0 on a client's first connection; later, from the welcome.
  std::uint64_t session = 0;  ///< Likewise.
};

/// The reply to a StoreHello. The pool's descriptor is sent along with it.
struct StoreWelcome {
  std::uint64_t store = 0;
  std::uint64_t session = 0;
  std::int64_t page_tokens = 0;
  std::uint64_t pool_bytes = 0;
};

auto fields(MaybeConst<StoreHello> auto& x) { return std::tie(x.store, x.session); }
auto fields(MaybeConst<StoreWelcome> auto& x) {
  return std::tie(x.store, x.session, x.page_tokens, x.pool_bytes);
}
auto fields(MaybeConst<SpanSelection> auto& x) { return std::tie(x.spec, x.tokens, x.pack); }
auto fields(MaybeConst<PartExtent> auto& x) {
  return std::tie(x.plane, x.stored, x.copied, x.first_page, x.slots, x.rows, x.packed);
}
auto fields(MaybeConst<CopyOutcome> auto& x) { return std::tie(x.copied, x.overflowed); }
auto fields(MaybeConst<PoolGrant> auto& x) {
  return std::tie(x.ticket, x.extents, x.dropped_pages);
}

template <typename... Values>
std::string encode(const Values&... values) {
  std::string bytes;
  (Writer(bytes, kWireEncoding).put(values), ...);
  return bytes;
}

inline std::string encode_keys(const PageKeys& keys) {
  std::string bytes = to_bytes(static_cast<std::uint32_t>(keys.size()));
  for (std::size_t i = 0; i < keys.size(); ++i) Writer(bytes).put(keys[i]);
  return bytes;
}

inline PageKeys decode_keys(Reader& reader) {
  PageKeys keys;
  for (auto left = reader.read<std::uint32_t>(); left > 0; --left) {
    keys.push_back(reader.read<std::string_view>());
  }
  return keys;
}

}  // namespace kvferry::detail::store
