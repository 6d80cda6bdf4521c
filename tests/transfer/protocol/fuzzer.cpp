// A libFuzzer target for what a peer sends: the decoders alone, the protocol behind them, and the
// agent's port.
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "support/network.hpp"
#include "support/rank.hpp"
#include "support/transport_peer.hpp"
#include "transport/nixl/nixl_lane.hpp"
#include "transport/ucx/ucx_lane.hpp"

namespace kvferry::test {
namespace {

/// Whatever decodes must encode to something that decodes to the same.
void decode_alone(std::string_view input) {
  std::string first;
  try {
    detail::encode(detail::decode(input), first);
  } catch (const Error&) {
    return;
  }
  std::string second;
  detail::encode(detail::decode(first), second);
  check_rule(first == second, 7, "a message changes on its way");
}

template <typename Value>
void decode_as(std::string_view input) {
  std::string first;
  try {
    first = detail::to_wire(detail::from_wire<Value>(input));
  } catch (const Error&) {
    return;
  }
  check_rule(first == detail::to_wire(detail::from_wire<Value>(first)), 7,
             "a frame changes on its way");
}

/// As a frame, and as each thing that a lane puts in one.
void decode_as_frame(std::string_view input) {
  decode_as<detail::Frame>(input);
  decode_as<detail::TcpOffer>(input);
  decode_as<detail::TcpLocation>(input);
  decode_as<detail::ArenaExport>(input);
  decode_as<detail::ArenaLocation>(input);
  decode_as<detail::UcxOffer>(input);
  decode_as<detail::UcxLocation>(input);
  decode_as<detail::NixlLocation>(input);
}

/// A peer that has the secret sends the input's frames to a real transport, whose listener gives
/// each announced chunk back. The first byte says which side opens the link, and each frame is
/// prefixed by its length in one byte.
void offer_to_the_port(std::string_view input) {
  if (input.size() < 8 || input[0] % 16 != 0) return;  // A handshake takes as long as many inputs.
  static TransportPeer transport;
  static RawPeer peer;
  if (input[0] % 32 == 0) {
    peer.connect_to(transport);
  } else {
    peer.accept_from(transport);
  }
  for (input.remove_prefix(1); !input.empty();) {
    const std::string_view bytes = input.substr(1, static_cast<std::uint8_t>(input[0]));
    input.remove_prefix(1 + bytes.size());
    try {
      peer.send(detail::from_wire<detail::Frame>(bytes));
    } catch (const Error&) {
      break;
    }
  }
  peer.hang_up(transport);
  check_rule(poll_until([] { return transport.transport.drained(); }, transport), 7,
             "a link outlives its peer");
}

/// The first byte picks a message of a real transfer, and the second picks the options. Each
/// further three bytes are an offset in that message, and the bits to flip there.
void damage_a_transfer(std::string_view input) {
  static const std::vector<PlaneShape> planes = {{},
                                                 {.name = "state",
                                                  .axes = "block dim",
                                                  .rows = 1,
                                                  .replicated = true,
                                                  .state = true,
                                                  .group = "state"}};
  static Rank source({.planes = planes});
  static Rank destination({.planes = planes, .seed = 1});
  static const Request request{.tokens = range(0, 10)};
  static const Span held = source.hold(request);
  static const Span target = destination.expect(request);
  const auto byte = [&](std::size_t at) {
    return std::size_t{static_cast<std::uint8_t>(input[at])};
  };

  Network network(1);
  detail::ProtocolOptions options = Network::options();
  options.path = byte(1) % 2 == 0 ? Path::staged : Path::direct;
  options.checksum = byte(1) / 2 % 2 == 0;
  network.add(options);
  if (byte(1) / 4 % 2 == 0) network.use_lane(detail::LaneKind::shared_memory);
  network.tamper([&, skipped = byte(0) % 32](std::string& bytes) mutable {
    if (skipped-- != 0) return;
    for (std::size_t at = 2; at + 2 < input.size(); at += 3) {
      char& hit = bytes[(byte(at) + 256 * byte(at + 1)) % bytes.size()];
      hit = static_cast<char>(hit ^ input[at + 2]);
    }
  });
  const Transfer& sent = network.send(0, "req", held, 2 * Network::kTimeout, false);
  network.receive(1, "req", target, {0});
  network.make_ready(sent, {.marks = {{.layer = 0, .stop = 5}}}, "meta");
  network.advance(Network::kTimeout / 3);
  network.make_ready(sent);
  network.advance(4 * Network::kTimeout);
  check_rule(network.leftovers().empty(), 7, "a damaged message leaves something behind");

  // An undamaged transfer restores the span's own cells, so any difference lies outside the span.
  Network undamaged(2);
  undamaged.send(0, "req", held);
  undamaged.receive(1, "req", target, {0});
  undamaged.settle();
  check_rule(source.difference().empty() && destination.difference().empty(), 1,
             "a damaged message reaches outside the span");
}

}  // namespace
}  // namespace kvferry::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  kvferry::test::decode_alone(input);
  kvferry::test::decode_as_frame(input);
  kvferry::test::offer_to_the_port(input);
  if (size >= 2) kvferry::test::damage_a_transfer(input);
  return 0;
}
