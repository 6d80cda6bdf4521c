#include "transfer/protocol/messages.hpp"

#include <iterator>

#include "runtime/serialize.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {
namespace {

template <typename Body>
void check_limits(const Body& body) {
  if constexpr (requires { body.code; }) {
    require(body.code <= ErrorCode::system, "there is no such error code");
  }
  if constexpr (requires { body.meta; }) {
    require_within(std::ssize(body.meta), 0, kMaxMetaBytes, "the length of meta");
  }
  if constexpr (requires { body.lane; }) {
    require(body.lane != LaneKind::direct && is_known(body.lane), "there is no such lane");
  }
}

}  // namespace

void encode(const Message& message, std::string& bytes) {
  bytes.clear();
  Writer writer(bytes, Encoding::extensible);
  writer.put(kProtocolVersion);
  writer.put(message);
}

Message decode(std::string_view bytes) {
  require(bytes.size() <= kMaxMessageBytes, "a message has ", bytes.size(), " B; the limit is ",
          kMaxMessageBytes);
  Reader reader(bytes, Encoding::extensible);
  const auto version = reader.read<std::uint16_t>();
  require_match(version == kProtocolVersion, "the two sides speak protocol versions ", version,
                " and ", kProtocolVersion);
  auto message = reader.read<Message>();
  reader.finish();
  std::visit([](const auto& body) { check_limits(body); }, message);
  return message;
}

}  // namespace kvferry::detail
