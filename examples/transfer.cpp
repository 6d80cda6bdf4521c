// A prefill rank with 4 heads sends a request to a decode rank that wants 2 of them, in another
// axis order and block size. The two agents would normally be in different processes.
#include <cstdint>
#include <exception>
#include <iostream>
#include <numeric>
#include <vector>

#include <kvferry/kvferry.hpp>

namespace kv = kvferry;

namespace {

kv::Array view(std::vector<float>& values, std::vector<std::int64_t> shape) {
  return {
      .data = values.data(), .dtype = {.name = "float32", .bytes = 4}, .shape = std::move(shape)};
}

bool transfer() {
  std::vector<float> computed(std::size_t{8} * 16 * 4 * 64);
  std::iota(computed.begin(), computed.end(), 0.0F);
  const kv::Cache prefill_cache({{.name = "k",
                                  .layers = {{0, view(computed, {8, 16, 4, 64})}},
                                  .heads = kv::Heads::shard(4, 1, 0)}});

  std::vector<float> received(std::size_t{4} * 2 * 32 * 64);
  const kv::Cache decode_cache({{.name = "k",
                                 .layers = {{0, view(received, {4, 2, 32, 64})}},
                                 .axes = "block head token dim",
                                 .heads = kv::Heads::shard(4, 2, 1)}});

  const kv::Range tokens{.start = 0, .stop = 40};
  const std::vector<std::int64_t> prefill_blocks{5, 0, 3};
  const std::vector<std::int64_t> decode_blocks{2, 1};

  kv::Agent prefill;
  kv::Agent decode;
  const kv::Handle sent = prefill.send("req-7", prefill_cache.span(prefill_blocks, tokens));
  const kv::Handle got =
      decode.receive("req-7", decode_cache.span(decode_blocks, tokens), {prefill.address()});
  got.wait(kv::Seconds(30));
  sent.wait(kv::Seconds(30));
  std::cout << got.stats().bytes << " B moved, " << got.stats().path << '\n';

  // Token 39, head 3: row 7 of prefill block 3, and row 7 of decode block 1.
  const std::size_t source = ((std::size_t{3} * 16 + 7) * 4 + 3) * 64;
  const std::size_t destination = ((std::size_t{1} * 2 + 1) * 32 + 7) * 64;
  return received[destination] == computed[source];
}

}  // namespace

int main() {
  try {
    return transfer() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
