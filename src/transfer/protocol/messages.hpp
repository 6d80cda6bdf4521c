// The messages between agents; docs/protocol.md gives their sequence. A transfer is named by the
// receiver's id for it, and the ids rise from one Ask to the next.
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
#include "transport/ipc/cache_export.hpp"
#include "transport/lane_kind.hpp"

namespace kvferry::detail {

using TransferId = std::uint64_t;

/// Appending a field does not change the version; see docs/protocol.md.
constexpr std::uint16_t kProtocolVersion = 2;

namespace message {

// From the receiver.

/// The first message on a link.
struct Hello {
  std::int64_t timeout_ms = 0;
};

/// Opens a transfer. The sender answers with an Offer once the key has been sent.
struct Ask {
  TransferId transfer = 0;
  std::string key;
  std::int32_t receivers = 1;
};

/// The receiver counts as done with the key, without reading it.
struct Decline {
  std::string key;
  std::int32_t receivers = 1;
};

/// The receiver still wants this key, and will ask for it later or is reading it.
struct Renew {
  std::string key;
};

/// Requests a wave on the staged path: cells that this source was elected for and has ready. The
/// next Pull follows the last Grant of this wave, and continues the numbering of the chunks.
struct Pull {
  TransferId transfer = 0;
  std::vector<Box> boxes;
  std::uint64_t chunk_bytes = 0;
  LaneKind lane = LaneKind::tcp;
  bool through_device = false;  ///< Whether chunks stay in device memory.
  /// The sender may pack chunks. The receiver knows such a chunk by its smaller size.
  bool pack = false;
};

/// A flow-control credit: the receiver has room for one more chunk.
struct Grant {
  TransferId transfer = 0;
};

/// The last read is over. The receiver waits for Confirm.
struct Done {
  TransferId transfer = 0;
  std::uint64_t direct_bytes = 0;
  std::vector<Box> checked{};  ///< All cells that were read, if there is a checksum.
  std::uint64_t checksum = 0;
};

/// The receiver needs nothing of this source.
struct Pass {
  TransferId transfer = 0;
};

// From the sender.

/// The answer to Hello.
struct Welcome {
  std::int64_t timeout_ms = 0;
};

/// Describes a cache. Sent once for each link and cache, before the cache's first Offer.
struct Describe {
  std::uint64_t cache = 0;
  CacheDescription description;
  CacheExport exported;
};

/// The cache has been destroyed, so the receiver should unmap it.
struct Forget {
  std::uint64_t cache = 0;
};

/// The answer to Ask: the span that the sender holds under the key.
struct Offer {
  TransferId transfer = 0;
  std::uint64_t cache = 0;
  SpanDescription span;
  std::uint64_t host_chunk_bytes = 0;  ///< The largest chunks that the sender's arenas take.
  std::uint64_t device_chunk_bytes = 0;
  Readiness ready;
  std::string meta;
  bool checksum = false;  ///< The sender requires a checksum.
};

/// More of an offer has been written.
struct Ready {
  TransferId transfer = 0;
  Readiness more;
  std::string meta;  ///< If not empty, replaces the offer's `meta`.
};

/// The answer to Done: the whole send is ready, and the sender still held its blocks when Done
/// arrived.
struct Confirm {
  TransferId transfer = 0;
};

// From either.

/// Fails one transfer.
struct Abort {
  TransferId transfer = 0;
  ErrorCode code = ErrorCode::cancelled;
  std::string reason;
};

/// A heartbeat. It lists the transfers that are queued or running on this side, so that the peer
/// does not time them out.
struct Beat {
  std::vector<TransferId> transfers;
};

/// Says why the link is about to close.
struct Goodbye {
  ErrorCode code = ErrorCode::peer_lost;
  std::string reason;
};

auto fields(MaybeConst<Hello> auto& x) { return std::tie(x.timeout_ms); }
auto fields(MaybeConst<Ask> auto& x) { return std::tie(x.transfer, x.key, x.receivers); }
auto fields(MaybeConst<Decline> auto& x) { return std::tie(x.key, x.receivers); }
auto fields(MaybeConst<Renew> auto& x) { return std::tie(x.key); }
auto fields(MaybeConst<Pull> auto& x) {
  return std::tie(x.transfer, x.boxes, x.chunk_bytes, x.lane, x.through_device, x.pack);
}
auto fields(MaybeConst<Grant> auto& x) { return std::tie(x.transfer); }
auto fields(MaybeConst<Done> auto& x) {
  return std::tie(x.transfer, x.direct_bytes, x.checked, x.checksum);
}
auto fields(MaybeConst<Pass> auto& x) { return std::tie(x.transfer); }
auto fields(MaybeConst<Welcome> auto& x) { return std::tie(x.timeout_ms); }
auto fields(MaybeConst<Describe> auto& x) { return std::tie(x.cache, x.description, x.exported); }
auto fields(MaybeConst<Forget> auto& x) { return std::tie(x.cache); }
auto fields(MaybeConst<Offer> auto& x) {
  return std::tie(x.transfer, x.cache, x.span, x.host_chunk_bytes, x.device_chunk_bytes, x.ready,
                  x.meta, x.checksum);
}
auto fields(MaybeConst<Ready> auto& x) { return std::tie(x.transfer, x.more, x.meta); }
auto fields(MaybeConst<Confirm> auto& x) { return std::tie(x.transfer); }
auto fields(MaybeConst<Abort> auto& x) { return std::tie(x.transfer, x.code, x.reason); }
auto fields(MaybeConst<Beat> auto& x) { return std::tie(x.transfers); }
auto fields(MaybeConst<Goodbye> auto& x) { return std::tie(x.code, x.reason); }

}  // namespace message

/// A message's index in this list is its type on the wire.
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
