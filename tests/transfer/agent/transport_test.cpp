// Real transports on loopback, polled by the test's own thread.
#include <algorithm>

#include "support/checks.hpp"
#include "support/random.hpp"
#include "support/transport_peer.hpp"

namespace kvferry::test {
namespace {

using detail::LaneKind;
using detail::Payload;
using Announcement = detail::Transport::Announcement;
namespace frame = detail::frame;

class Transports : public testing::Test {
 protected:
  bool until(const std::function<bool()>& holds) { return poll_until(holds, receiver_, sender_); }
  void connect() { receiver_.connect(sender_.transport.address()); }

  void open_lane(TransportPeer& receiver, LaneKind expected) {
    receiver.connect(sender_.transport.address());
    receiver.transport.choose_lane({.link = receiver.connected, .source = {}, .destination = {}});
    ASSERT_TRUE(poll_until([&] { return receiver.lane.has_value(); }, receiver, sender_));
    ASSERT_EQ(receiver.lane->lane, expected);
  }

  static Payload part_of(TransportPeer& peer, std::uint64_t offset, std::uint64_t bytes) {
    return {.buffer = peer.arenas.in({}).get(), .offset = offset, .bytes = bytes};
  }

  TransportPeer receiver_;
  TransportPeer sender_;
};

TEST_F(Transports, MessagesOfAnySizeArriveInOrderBeforeALingeringClose) {
  connect();
  Random random(1);
  std::vector<std::string> sent;
  while (sent.size() < 300) {
    const auto bytes =
        static_cast<std::size_t>(sent.size() > 40 ? 1 : random.among({0, 100, 70000, 1100000}));
    receiver_.transport.send(receiver_.connected,
                             sent.emplace_back(bytes, static_cast<char>(sent.size())));
  }
  ASSERT_TRUE(until([&] { return sender_.messages.size() == sent.size(); }));
  receiver_.transport.send(receiver_.connected, sent.emplace_back("last words"));
  receiver_.transport.close(receiver_.connected, true);
  ASSERT_TRUE(until([&] { return sender_.loss && receiver_.transport.drained(); }));
  EXPECT_TRUE(sender_.messages == sent);
  EXPECT_FALSE(receiver_.loss);
}

TEST_F(Transports, AFlushedMessageArrivesThoughItsSenderNeverPollsAgain) {
  connect();
  ASSERT_TRUE(until([&] { return sender_.accepted != 0; }));
  for (int i = 0; i < 20; ++i) receiver_.transport.send(receiver_.connected, std::to_string(i));
  receiver_.transport.flush();
  ASSERT_TRUE(poll_until([&] { return sender_.messages.size() == 20; }, sender_));
  EXPECT_EQ(sender_.messages.back(), "19");
}

TEST_F(Transports, APeerThatIsHalfConnectedWhenListeningStopsIsTurnedAway) {
  connect();
  receiver_.poll();
  sender_.poll();
  sender_.transport.stop_listening();
  EXPECT_TRUE(until([&] { return receiver_.loss.has_value(); }));
  EXPECT_EQ(sender_.accepted, 0U);
}

TEST_F(Transports, OnTcpChunksOfAnySizeArriveAroundThoseThatAreSkipped) {
  TransportPeer receiver({.secret = "secret", .transport = "tcp"});
  open_lane(receiver, LaneKind::tcp);
  Random random(2);
  const Payload source = part_of(sender_, 0, TransportPeer::kArenaBytes);
  std::generate_n(source.data(), source.bytes,
                  [&] { return static_cast<std::byte>(random.bits()); });
  std::vector<Payload> chunks;
  for (std::uint64_t at = 0; at < (6U << 20U); at += chunks.back().bytes) {
    chunks.push_back(part_of(
        sender_, at, static_cast<std::uint64_t>(random.among({1, 4097, 262144, 262145, 700001}))));
    sender_.transport.send_chunk(sender_.accepted, LaneKind::tcp,
                                 {.transfer = 1, .index = chunks.size() - 1}, chunks.back(),
                                 chunks.size());
  }
  receiver.take_chunk = [&](Announcement& announcement) {
    const std::uint64_t index = announcement.chunk.tag.index;
    if (index % 3 == 1) {
      receiver.transport.release_chunk(announcement);
      receiver.completed[index] = "";
    } else {
      receiver.transport.read_chunk(
          announcement, part_of(receiver, chunks[index].offset, chunks[index].bytes), index);
    }
  };
  ASSERT_TRUE(poll_until(
      [&] { return receiver.completed.size() + sender_.completed.size() == 2 * chunks.size(); },
      receiver, sender_));
  for (std::size_t index = 0; index < chunks.size(); ++index) {
    const std::span target(part_of(receiver, chunks[index].offset, 0).data(), chunks[index].bytes);
    EXPECT_EQ(receiver.completed[index], "");
    if (index % 3 == 1) {
      EXPECT_EQ(std::ranges::count(target, std::byte{0}), std::ssize(target));
    } else {
      EXPECT_TRUE(std::equal(target.begin(), target.end(), chunks[index].data()));
    }
  }
}

TEST_F(Transports, ABorrowedChunkStaysReadableAfterItsSenderHasGone) {
  std::optional<TransportPeer> sender(std::in_place);
  receiver_.connect(sender->transport.address());
  receiver_.transport.choose_lane({.link = receiver_.connected, .source = {}, .destination = {}});
  ASSERT_TRUE(poll_until([&] { return receiver_.lane.has_value(); }, receiver_, *sender));
  Announcement* held = nullptr;
  const std::byte* borrowed = nullptr;
  receiver_.take_chunk = [&](Announcement& announcement) {
    held = &announcement;
    borrowed = receiver_.transport.borrow_chunk(announcement, Device::cpu());
  };
  const Payload chunk = part_of(*sender, 4096, 100);
  chunk.data()[99] = std::byte{7};
  sender->transport.send_chunk(sender->accepted, LaneKind::shared_memory, {.transfer = 1}, chunk,
                               1);
  ASSERT_TRUE(poll_until([&] { return held != nullptr; }, receiver_, *sender));
  EXPECT_TRUE(sender->completed.empty());
  sender.reset();
  ASSERT_TRUE(poll_until([&] { return receiver_.loss.has_value(); }, receiver_));
  EXPECT_EQ(borrowed[99], std::byte{7});
  receiver_.transport.release_chunk(*held);
}

TEST_F(Transports, AChunkOutsideTheMappedArenaIsNotBorrowed) {
  open_lane(receiver_, LaneKind::shared_memory);
  int seen = 0;
  receiver_.take_chunk = [&](Announcement& announcement) {
    EXPECT_TRUE(refused([&] { receiver_.transport.borrow_chunk(announcement, Device::cpu()); },
                        {"outside its arena"}));
    receiver_.transport.release_chunk(announcement);
    ++seen;
  };
  for (const std::uint64_t offset :
       {TransportPeer::kArenaBytes - 64, ~std::uint64_t{63}, std::uint64_t{1}})
    sender_.transport.send_chunk(sender_.accepted, LaneKind::shared_memory, {.transfer = 1},
                                 part_of(sender_, offset, 128), offset);
  EXPECT_TRUE(until([&] { return seen == 3 && sender_.completed.size() == 3; }));
}

TEST(Probes, OneThatWasNotWrittenIsFoundOut) {
  detail::ProbeBuffers probes;
  const Payload source = probes.source({}, detail::kCheckedProbeBytes);
  for (int round = 0; round < 2; ++round) {
    const auto target = probes.target({}, source.bytes);
    EXPECT_NE(target->offset, probes.target({}, source.bytes)->offset);
    EXPECT_FALSE(detail::ProbeBuffers::arrived(*target));
    std::copy_n(source.data(), source.bytes, target->data());
    EXPECT_TRUE(detail::ProbeBuffers::arrived(*target));
  }
}

TEST_F(Transports, ALaneOfALaterReleaseIsRefusedWithoutLosingTheLink) {
  RawPeer later;
  later.connect_to(sender_);
  later.send(frame::LaneRequest{.lane = static_cast<LaneKind>(9), .memory = {}});
  ASSERT_TRUE(poll_until([&] { return later.frames.size() == 2; }, later, sender_));
  EXPECT_EQ(std::get<frame::LaneAnswer>(later.frames[1]).refusal,
            "its release does not have this lane");
  EXPECT_FALSE(sender_.loss);
}

TEST_F(Transports, AFrameOutOfTurnClosesItsLink) {
  RawPeer peer;
  const std::vector<detail::Frame> wrong_from_either = {
      frame::Join{}, frame::Admit{}, frame::LaneAnswer{}, frame::Release{1},
      frame::Chunk{.tag = {.transfer = 1}, .memory = {}}};
  for (const detail::Frame& wrong : wrong_from_either) {
    for (const bool as_receiver : {true, false}) {
      sender_.loss.reset();
      as_receiver ? peer.connect_to(sender_) : peer.accept_from(sender_);
      peer.send(wrong);
      ASSERT_TRUE(
          poll_until([&] { return sender_.loss && sender_.transport.drained(); }, peer, sender_));
      EXPECT_TRUE(is_error(sender_.loss, ErrorCode::peer_lost, {"protocol was broken"}));
    }
  }
}

}  // namespace
}  // namespace kvferry::test
