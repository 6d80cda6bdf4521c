// A StoreServer and its clients, over a real socket.
#include <thread>

#include "runtime/os/unix_socket.hpp"
#include "store/rpc/wire.hpp"
#include "support/checks.hpp"
#include "support/pages.hpp"

namespace kvferry::test {
namespace {

using namespace detail;
using namespace detail::store;

class ServedStore : public OnEachDevice {
 protected:
  TemporaryFolder folder;
  std::string address = folder.path() + "/socket";
  std::optional<StoreServer> server{
      std::in_place, address,
      StoreOptions{.page_tokens = kPageTokens, .host_bytes = 64 * kPageBytes}};
};

TEST_P(ServedStore, ClientsOnManyThreadsSharePages) {
  Store writer = Store::connect(address);
  Store reader = Store::connect(address);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (std::uint64_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread, on = device()] {
      Rank source({.seed = thread}, on);
      Rank destination({.planes = {{.heads = heads(1, 2, 2)}}}, on);
      for (std::uint64_t round = 0; round < 20; ++round) {
        put(writer, source, 4 * thread + round % 4, 4);
        EXPECT_EQ(restore(reader, destination, 4 * thread + round % 4, 4), 4);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(server->stats().clients, 2U);
  server.reset();
  EXPECT_TRUE(is_error(error_of([&] { static_cast<void>(reader.stats()); }), ErrorCode::peer_lost,
                       {address}));
  EXPECT_FALSE(std::filesystem::exists(address));
}

INSTANTIATE_TEST_SUITE_P(On, ServedStore, each_device(), device_name);

TEST(StoreServerProtocol, GarbledRequestsLeakNothing) {
  const TemporaryFolder folder;
  const std::string address = folder.path() + "/socket";
  const StoreServer server(address, {.page_tokens = kPageTokens, .host_bytes = 64 * kPageBytes});
  Rank rank({});
  const SpanSelection selection{.spec = rank.cache().spec(), .tokens = range(0, 16)};
  const std::vector<std::string> requests{
      encode(StoreCall::begin_put, selection) + encode_keys(keys_of(7, 2)),
      encode(StoreCall::lookup, 1.0, std::vector{selection.spec}) + encode_keys(keys_of(7, 2)),
      encode(StoreCall::begin_restore, selection, Hit{}),
      encode(StoreCall::finish, std::uint64_t{1}, CopyOutcome{})};
  UnixSocket socket = UnixSocket::connect(address, kNever);
  socket.send(encode(kWireMagic, kWireVersion, StoreHello{}), kNever);
  socket.receive(kNever);
  Random random(0);
  for (std::uint64_t round = 1; round < 3000; ++round) {
    std::string request = requests[random.below(requests.size())];
    request[random.below(request.size())] = static_cast<char>(random.bits());
    if (random.one_in(4)) request.resize(random.below(request.size()));
    socket.send(request, kNever);
    const std::string answer = socket.receive(kNever);
    if (answer[0] != 0 || request[0] != static_cast<char>(StoreCall::begin_put)) continue;
    socket.send(
        encode(StoreCall::finish, from_bytes<PoolGrant>(answer.substr(1), kWireEncoding).ticket,
               CopyOutcome{}),
        kNever);
    socket.receive(kNever);
  }
  EXPECT_EQ(server.stats().pages, 0U);
  Store store = Store::connect(address);
  put(store, rank, 1, 8);
  EXPECT_EQ(restore(store, rank, 1, 8), 8);

  UnixSocket newer = UnixSocket::connect(address, kNever);
  newer.send(encode(kWireMagic, kWireVersion + 1, StoreHello{}), kNever);
  EXPECT_NE(newer.receive(kNever).find("run one release in both"), std::string::npos);
}

}  // namespace
}  // namespace kvferry::test
