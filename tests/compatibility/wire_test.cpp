// Neighbouring releases must understand each other. Each file wire-RELEASE.txt has the bytes in
// which that release sends the samples below. A released file never changes; add one for a release
// that appends a field.
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <map>

#include "store/rpc/wire.hpp"
#include "support/checks.hpp"
#include "support/rank.hpp"
#include "transfer/protocol/messages.hpp"
#include "transport/ipc/shared_memory_lane.hpp"
#include "transport/nixl/nixl_lane.hpp"
#include "transport/tcp/tcp_lane.hpp"
#include "transport/ucx/ucx_lane.hpp"

namespace kvferry::test {
namespace {

using namespace detail;

constexpr const char* kThisRelease = "0.2";

struct Sample {
  std::string bytes;
  /// Decodes any release's bytes for this sample, and encodes the result again.
  std::function<std::string(std::string_view)> recode;
};

Sample of_message(const Message& message) {
  const auto bytes_of = [](const Message& each) {
    std::string bytes;
    encode(each, bytes);
    return bytes;
  };
  return {.bytes = bytes_of(message),
          .recode = [=](std::string_view bytes) { return bytes_of(decode(bytes)); }};
}

template <typename Value>
Sample of(const Value& value) {
  return {.bytes = to_wire(value),
          .recode = [](std::string_view bytes) { return to_wire(from_wire<Value>(bytes)); }};
}

CacheSpec sample_spec() {
  return {.model = "m",
          .token_shard = {.rank = 1, .size = 2, .run = 4},
          .planes = {{.name = "k",
                      .dtype = {.name = "bfloat16", .bytes = 2},
                      .format = "f",
                      .row_shape = {128},
                      .layers = {3, 5},
                      .heads = {.start = 1, .stop = 2, .total = 8},
                      .tokens_per_row = 4,
                      .window = 64,
                      .state = true,
                      .group = "g",
                      .block_tokens = 16}}};
}

std::map<std::string, Sample> message_samples() {
  const Box box{.plane = 1,
                .layers = {3, 5},
                .heads = range(1, 2),
                .rows = {.first = 4, .count = 6, .run = 2, .period = 8}};
  const Readiness ready{.everywhere = 10, .marks = {{.layer = 3, .stop = 20}}};
  const CacheDescription description{
      .spec = sample_spec(),
      .layouts = {{.blocks = 9,
                   .rows_per_block = 4,
                   .strides = {{.block = 1024, .row = 256, .head = 512, .dims = {2}}},
                   .strides_of = {0, 0}}},
      .device = Device::gpu(1)};
  const CacheExport exported{.process = 11,
                             .cache = 12,
                             .refusal = "r",
                             .host = "h",
                             .gpu = "u",
                             .fd_server = "s",
                             .memories = {{.handle = "i", .segments = {13}}},
                             .locations = {{{.memory = 1, .offset = 14}}}};
  const SpanDescription span{.tokens = range(2, 30),
                             .planes = {{.layers = {3, 5}, .table = 1}},
                             .tables = {{.first_entry = 6, .blocks = {8, 2}}}};
  return {{"Hello", of_message(message::Hello{30000})},
          {"Welcome", of_message(message::Welcome{20000})},
          {"Goodbye", of_message(message::Goodbye{.code = ErrorCode::mismatch, .reason = "why"})},
          {"Beat", of_message(message::Beat{{7, 9}})},
          {"Abort",
           of_message(message::Abort{.transfer = 7, .code = ErrorCode::timeout, .reason = "why"})},
          {"Ask", of_message(message::Ask{.transfer = 7, .key = "key", .receivers = 2})},
          {"Decline", of_message(message::Decline{.key = "key", .receivers = 2})},
          {"Describe", of_message(message::Describe{
                           .cache = 12, .description = description, .exported = exported})},
          {"Forget", of_message(message::Forget{12})},
          {"Offer", of_message(message::Offer{.transfer = 7,
                                              .cache = 12,
                                              .span = span,
                                              .host_chunk_bytes = 4096,
                                              .device_chunk_bytes = 8192,
                                              .ready = ready,
                                              .meta = "meta",
                                              .checksum = true})},
          {"Pull", of_message(message::Pull{.transfer = 7,
                                            .boxes = {box},
                                            .chunk_bytes = 4096,
                                            .lane = LaneKind::ucx,
                                            .through_device = true})},
          {"Grant", of_message(message::Grant{7})},
          {"Done", of_message(message::Done{
                       .transfer = 7, .direct_bytes = 100, .checked = {box}, .checksum = 99})},
          {"Pass", of_message(message::Pass{7})},
          {"Confirm", of_message(message::Confirm{7})},
          {"Ready", of_message(message::Ready{.transfer = 7, .more = ready, .meta = "meta"})},
          {"Renew", of_message(message::Renew{"key"})}};
}

std::map<std::string, Sample> frame_samples() {
  const Memory memory{.kind = Memory::Kind::device, .gpu = 1};
  return {
      {"Join", of<Frame>(frame::Join{.token = "t", .index = 1, .count = 4, .address = "a:1"})},
      {"Admit", of<Frame>(frame::Admit{"host"})},
      {"Refuse", of<Frame>(frame::Refuse{"why"})},
      {"Message", of<Frame>(frame::Message{"bytes"})},
      {"LaneRequest",
       of<Frame>(frame::LaneRequest{
           .number = 6, .lane = LaneKind::shared_memory, .memory = memory, .dry_run = true})},
      {"LaneAnswer",
       of<Frame>(frame::LaneAnswer{.number = 6, .details = "details", .refusal = "why"})},
      {"ProbeRequest", of<Frame>(frame::ProbeRequest{
                           .number = 6, .lane = LaneKind::nixl, .memory = memory, .bytes = 64})},
      {"Chunk", of<Frame>(frame::Chunk{.ticket = 5,
                                       .tag = {.transfer = 7, .index = 3},
                                       .lane = LaneKind::tcp,
                                       .memory = memory,
                                       .bytes = 64,
                                       .location = "at"})},
      {"Release", of<Frame>(frame::Release{5})}};
}

std::map<std::string, Sample> all_samples() {
  const store::CellRect cells{.layers = {3, 5}, .heads = range(1, 2)};
  std::map<std::string, Sample> samples = {
      {"TcpOffer", of(TcpOffer{.token = "t", .max_streams = 8})},
      {"TcpLocation", of(TcpLocation{.first_stream = 2, .slice_bytes = 4096})},
      {"ArenaExport", of(ArenaExport{.memory = {.kind = Memory::Kind::pinned, .gpu = 1},
                                     .bytes = 64,
                                     .process = 11,
                                     .id = 12,
                                     .fd_server = "s",
                                     .gpu = "u",
                                     .handle = "i"})},
      {"ArenaLocation", of(ArenaLocation{256})},
      {"UcxOffer", of(UcxOffer{"worker"})},
      {"UcxLocation", of(UcxLocation{.address = 4096, .remote_key = "key"})},
      {"NixlLocation", of(NixlLocation{.address = 4096, .metadata = "metadata"})},
      {"StoreHello", of(store::StoreHello{.store = 1, .session = 2})},
      {"StoreWelcome",
       of(store::StoreWelcome{.store = 1, .session = 2, .page_tokens = 256, .pool_bytes = 4096})},
      {"SpanSelection", of(store::SpanSelection{.spec = sample_spec(), .tokens = range(2, 30)})},
      {"PoolGrant", of(store::PoolGrant{.ticket = 5,
                                        .extents = {{.plane = 1,
                                                     .stored = cells,
                                                     .copied = cells,
                                                     .first_page = 2,
                                                     .slots = {6},
                                                     .rows = {range(0, 3)}}},
                                        .dropped_pages = 4})},
      {"CopyOutcome", of(store::CopyOutcome{.copied = true, .overflowed = {6}})},
      {"Hit", of(Hit{.tokens = 512, .store = 1, .lease = 3, .disk_tokens = 256})},
      {"ModelUsage", of(ModelUsage{.model = "m", .host_pages = 1, .disk_bytes = 2})},
      {"PageEvents",
       of(PageEvents{.events = {{.sequence = 3, .model = "m", .key = "k", .after = {.host = true}}},
                     .last = 3,
                     .lost = 2})},
      {"StoreStats", of(StoreStats{.pages = 1, .host_bytes = 2, .disk_errors = 3})}};
  samples.merge(message_samples());
  samples.merge(frame_samples());
  return samples;
}

std::string to_hex(std::string_view bytes) {
  std::string hex;
  for (const unsigned char byte : bytes)
    hex += concat(std::hex, std::setw(2), std::setfill('0'), unsigned{byte});
  return hex;
}

std::map<std::string, std::string> read_golden(const std::filesystem::path& path) {
  std::map<std::string, std::string> golden;
  std::ifstream file(path);
  for (std::string name, hex; file >> name >> hex;) {  // NOLINT(readability-isolate-declaration)
    for (std::size_t at = 0; at < hex.size(); at += 2)
      golden[name] += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  }
  return golden;
}

std::filesystem::path golden_folder() {
  return std::filesystem::path(KVFERRY_TESTS_FOLDER) / "compatibility";
}

TEST(Wire, EachMessageAndFrameHasASample) {
  EXPECT_EQ(message_samples().size(), std::variant_size_v<Message>);
  EXPECT_EQ(frame_samples().size(), std::variant_size_v<Frame>);
}

TEST(Wire, AnAskIsLaidOutAsTheManualSays) {
  // Version, type, size, transfer, key, receivers.
  EXPECT_EQ(to_hex(all_samples().at("Ask").bytes),
            "0200"
            "05"
            "13000000"
            "0700000000000000"
            "030000006b6579"
            "02000000");
}

TEST(Wire, ThisReleaseSendsItsGoldenBytes) {
  auto golden = read_golden(golden_folder() / concat("wire-", kThisRelease, ".txt"));
  for (const auto& [name, sample] : all_samples())
    EXPECT_TRUE(sample.bytes == golden[name])
        << "it sends: " << name << ' ' << to_hex(sample.bytes);
}

// Samples leave appended fields at their defaults, so each release's bytes mean the same.
TEST(Wire, TheBytesOfEachReleaseAreUnderstood) {
  const auto samples = all_samples();
  std::size_t understood = 0;
  for (const auto& file : std::filesystem::directory_iterator(golden_folder())) {
    if (file.path().extension() != ".txt") continue;
    for (const auto& [name, bytes] : read_golden(file.path())) {
      EXPECT_EQ(to_hex(samples.at(name).recode(bytes)), to_hex(samples.at(name).bytes)) << name;
      ++understood;
    }
  }
  EXPECT_GE(understood, samples.size());
}

/// Two structs as a later release might have them: one that is nested, and a message.
struct LaterMark : Readiness::Mark {
  std::string note = "none";
};
struct LaterReadiness {
  std::int64_t everywhere = 0;
  std::vector<LaterMark> marks;
  std::uint32_t first = 1;
  std::uint32_t second = 2;
};
auto fields(MaybeConst<LaterMark> auto& x) { return std::tie(x.layer, x.stop); }
auto added_fields(MaybeConst<LaterMark> auto& x) { return std::tie(x.note); }
auto fields(MaybeConst<LaterReadiness> auto& x) { return std::tie(x.everywhere, x.marks); }
auto added_fields(MaybeConst<LaterReadiness> auto& x) { return std::tie(x.first, x.second); }

TEST(Wire, AppendedFieldsAreSkippedByThisReleaseAndKeepTheirDefaultsInALaterOne) {
  const LaterReadiness later{
      .everywhere = 10,
      .marks = {{{.layer = 3, .stop = 20}, "a"}, {{.layer = 4, .stop = 30}, "b"}},
      .first = 8,
      .second = 9};
  EXPECT_EQ(from_wire<LaterReadiness>(to_wire(later)).second, 9U);
  const auto here = from_wire<Readiness>(to_wire(later));
  EXPECT_EQ(here.at(0) + here.at(3) + here.at(4), 10 + 20 + 30);
  const auto back = from_wire<LaterReadiness>(to_wire(here));
  EXPECT_EQ(back.marks.at(1).stop, 30);
  EXPECT_EQ(back.marks.at(1).note, "none");
  EXPECT_EQ(back.second, 2U);
}

}  // namespace
}  // namespace kvferry::test
