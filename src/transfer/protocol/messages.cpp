#include "transfer/protocol/messages.hpp"

#include <iterator>

#include "runtime/serialize.hpp"
#include "transport/link.hpp"

namespace kvferry::detail {
namespace {

template <std::size_t Type = 0>
Message read_body(std::size_t type, Reader& reader) {
  if constexpr (Type == std::variant_size_v<Message>) {
    fail(ErrorCode::invalid_argument, "there is no message of type ", type);
  } else {
    if (type != Type) return read_body<Type + 1>(type, reader);
    auto body = reader.read<std::variant_alternative_t<Type, Message>>();
    if constexpr (requires { body.code; }) {
      require(body.code <= ErrorCode::system, "there is no such error code");
    }
    if constexpr (requires { body.meta; }) {
      require_within(std::ssize(body.meta), 0, kMaxMetaBytes, "the length of meta");
    }
    return body;
  }
}

}  // namespace

void encode(const Message& message, std::string& bytes) {
  bytes.clear();
  Writer writer(bytes);
  writer.put(kProtocolVersion);
  writer.put(static_cast<std::uint8_t>(message.index()));
  std::visit([&](const auto& body) { writer.put(body); }, message);
}

Message decode(std::string_view bytes) {
  require(bytes.size() <= kMaxMessageBytes, "a message has ", bytes.size(), " B; the limit is ",
          kMaxMessageBytes);
  Reader reader(bytes);
  const auto version = reader.read<std::uint16_t>();
  require_match(version == kProtocolVersion, "the two sides speak protocol versions ", version,
                " and ", kProtocolVersion);
  Message message = read_body(reader.read<std::uint8_t>(), reader);
  reader.finish();
  return message;
}

}  // namespace kvferry::detail
