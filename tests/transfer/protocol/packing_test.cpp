// Packed chunks, between real protocols.
#include "transfer/protocol/three_nodes.hpp"

namespace kvferry::test {
namespace {

class PackedChunks : public ThreeNodes {
 protected:
  /// Moves 16 chunks of bf16 and checks them. Returns the bytes that moved packed.
  std::uint64_t move(std::size_t from, std::size_t to, std::uint64_t wild_one_in) {
    const std::string key = std::to_string(++requests_);
    RankShape shape{.planes = {{.dims = {256}, .wild_one_in = wild_one_in}}, .seed = requests_};
    Rank source(shape);
    shape.irregular = true;
    Rank destination(shape);
    const Transfer& sent =
        network_.send(from, key, source.hold({.tokens = kTokens}), Network::kTtl);
    const Transfer& got =
        network_.receive(to, key, destination.expect({.tokens = kTokens}), {from}, 1);
    network_.advance(Network::kTimeout / 2);
    EXPECT_TRUE(succeeded(sent) && succeeded(got));
    EXPECT_EQ(destination.difference(), "");
    EXPECT_EQ(sent.stats.packed_bytes, got.stats.packed_bytes);
    return got.stats.packed_bytes;
  }

  std::size_t add_packer() {
    return add([](auto& options) { options.pack = true; });
  }

  static constexpr std::uint64_t kBytes = 128 << 10;
  static constexpr std::uint64_t kRarely = 20000;

 private:
  std::uint64_t requests_ = 0;
};

TEST_F(PackedChunks, AreOnlyForLanesThatCopy) {
  const std::size_t sender = add_packer();
  EXPECT_EQ(move(sender, add_packer(), kRarely), kBytes);
  network_.use_lane(detail::LaneKind::shared_memory);
  EXPECT_EQ(move(sender, add_packer(), kRarely), 0U);
}

TEST_F(PackedChunks, ComeBackAfterRandomBitsHaveMovedUnpacked) {
  const std::size_t sender = add_packer();
  const std::size_t receiver = add_packer();
  EXPECT_EQ(move(sender, receiver, 1), 0U);
  std::uint64_t packed = 0;
  for (int request = 0; request < 18 && packed < kBytes; ++request)
    packed = move(sender, receiver, kRarely);
  EXPECT_EQ(packed, kBytes);
}

}  // namespace
}  // namespace kvferry::test
