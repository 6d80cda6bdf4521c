// What agents say to each other; docs/protocol.md tells the sequence. A transfer is named by the
// receiver's id for it, which rises from one Ask to the next.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "kvferry/error.hpp"
#include "layout/election.hpp"
#include "layout/readiness.hpp"
#include "layout/span_data.hpp"
#include "transfer/protocol/limits.hpp"
#include "transport/ipc/export.hpp"

namespace kvferry::detail {

using TransferId = std::uint64_t;

constexpr std::uint16_t kProtocolVersion = 2;

namespace message {

// From the receiver.

struct Hello {
  std::string secret;
  std::int64_t timeout_ms = 0;
  bool nixl = false;  ///< Whether NIXL carries its chunks.
};

struct Ask {
  TransferId transfer = 0;
  std::string key;
  std::int32_t receivers = 1;
};

struct Decline {
  std::string key;
  std::int32_t receivers = 1;
};

/// The receiver still wants this key, and will ask for it later or is reading it.
struct Renew {
  std::string key;
};

/// A wave: cells that this source was elected for and has ready, to be staged. The next one follows
/// the last Grant for this one, and the numbers of its chunks go on from there.
struct Pull {
  TransferId transfer = 0;
  std::vector<Box> boxes;
  std::uint64_t chunk_bytes = 0;
  bool through_device = false;  ///< Whether chunks stay in device memory.
};

/// The receiver has a region for one more chunk.
struct Grant {
  TransferId transfer = 0;
};

/// The last read is over. The receiver waits for Confirm.
struct Done {
  TransferId transfer = 0;
  std::uint64_t direct_bytes = 0;
  std::vector<Box> checked{};  ///< All that it has read, if there is a checksum.
  std::uint64_t checksum = 0;
};

/// The receiver needs nothing of this source.
struct Pass {
  TransferId transfer = 0;
};

// From the sender.

struct Welcome {
  std::int64_t timeout_ms = 0;
};

/// Once for each link and cache, before its first offer.
struct Describe {
  std::uint64_t cache = 0;
  CacheDescription description;
  Export exported;
};

struct Forget {
  std::uint64_t cache = 0;
};

struct Offer {
  TransferId transfer = 0;
  std::uint64_t cache = 0;
  SpanDescription span;
  std::uint64_t host_chunk_bytes = 0;  ///< The largest that its arenas take.
  std::uint64_t device_chunk_bytes = 0;
  Readiness ready;
  std::string meta;
  bool checksum = false;  ///< The sender insists on one.
};

/// More of an offer has been written.
struct Ready {
  TransferId transfer = 0;
  Readiness more;
  std::string meta;  ///< Unless it is empty, it replaces the offer's.
};

/// The sender still held its blocks after Done had arrived, and all of them are ready.
struct Confirm {
  TransferId transfer = 0;
};

// From either.

struct Abort {
  TransferId transfer = 0;
  ErrorCode code = ErrorCode::cancelled;
  std::string reason;
};

/// This side is alive. It lists the transfers whose next move is this side's: they queue or work,
/// and have not stalled.
struct Beat {
  std::vector<TransferId> transfers;
};

struct Goodbye {
  ErrorCode code = ErrorCode::peer_lost;
  std::string reason;
};

auto fields(Like<Hello> auto& x) { return std::tie(x.secret, x.timeout_ms, x.nixl); }
auto fields(Like<Ask> auto& x) { return std::tie(x.transfer, x.key, x.receivers); }
auto fields(Like<Decline> auto& x) { return std::tie(x.key, x.receivers); }
auto fields(Like<Renew> auto& x) { return std::tie(x.key); }
auto fields(Like<Pull> auto& x) {
  return std::tie(x.transfer, x.boxes, x.chunk_bytes, x.through_device);
}
auto fields(Like<Grant> auto& x) { return std::tie(x.transfer); }
auto fields(Like<Done> auto& x) {
  return std::tie(x.transfer, x.direct_bytes, x.checked, x.checksum);
}
auto fields(Like<Pass> auto& x) { return std::tie(x.transfer); }
auto fields(Like<Welcome> auto& x) { return std::tie(x.timeout_ms); }
auto fields(Like<Describe> auto& x) { return std::tie(x.cache, x.description, x.exported); }
auto fields(Like<Forget> auto& x) { return std::tie(x.cache); }
auto fields(Like<Offer> auto& x) {
  return std::tie(x.transfer, x.cache, x.span, x.host_chunk_bytes, x.device_chunk_bytes, x.ready,
                  x.meta, x.checksum);
}
auto fields(Like<Ready> auto& x) { return std::tie(x.transfer, x.more, x.meta); }
auto fields(Like<Confirm> auto& x) { return std::tie(x.transfer); }
auto fields(Like<Abort> auto& x) { return std::tie(x.transfer, x.code, x.reason); }
auto fields(Like<Beat> auto& x) { return std::tie(x.transfers); }
auto fields(Like<Goodbye> auto& x) { return std::tie(x.code, x.reason); }

}  // namespace message

/// The position in this list is the type on the wire.
using Message =
    std::variant<message::Hello, message::Welcome, message::Goodbye, message::Beat, message::Abort,
                 message::Ask, message::Decline, message::Describe, message::Forget, message::Offer,
                 message::Pull, message::Grant, message::Done, message::Pass, message::Confirm,
                 message::Ready, message::Renew>;

/// Replaces the contents of `bytes`.
void encode(const Message& message, std::string& bytes);
/// Throws a mismatch for another version, and an invalid argument for malformed bytes.
Message decode(std::string_view bytes);

}  // namespace kvferry::detail
