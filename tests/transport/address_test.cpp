#include "transport/address.hpp"

#include "support/checks.hpp"

namespace kvferry::test {
namespace {

detail::Address parse(const std::string& text) { return detail::Address::parse(text, "listen"); }

TEST(Address, HasOneNumericSpelling) {
  EXPECT_EQ(parse("127.0.0.1:5000").text(), "127.0.0.1:5000");
  EXPECT_EQ(parse("127.0.0.1").text(), "127.0.0.1:0");
  EXPECT_EQ(parse("localhost:65535").text(), "127.0.0.1:65535");
  EXPECT_EQ(parse("127.0.1.1:80").text(), "127.0.0.1:80");
  EXPECT_EQ(parse("[::ffff:192.0.2.1]:80").text(), "192.0.2.1:80");
  EXPECT_EQ(parse("[0:0::1]:80").text(), "[::1]:80");
  EXPECT_EQ(parse("[::1]").text(), "[::1]:0");
  EXPECT_EQ(parse("::1").text(), "[::1]:0");
  EXPECT_EQ(parse("127.0.0.1:5000").port(), 5000);
  EXPECT_EQ(parse("127.0.0.1:5000").advertised().text(), "127.0.0.1:5000");
}

TEST(Address, KnowsLoopback) {
  for (const char* text : {"127.0.0.1", "127.8.9.10:1", "localhost", "[::1]:1"}) {
    EXPECT_TRUE(parse(text).loopback()) << text;
  }
  for (const char* text : {"0.0.0.0", "192.0.2.127", "::", "[2001:db8::1]:1"}) {
    EXPECT_FALSE(parse(text).loopback()) << text;
  }
}

TEST(Address, ErrorsNameTheBadAddress) {
  for (const char* text :
       {"", ":80", "[]:80", "127.0.0.1:", "127.0.0.1:65536", "127.0.0.1:-1", "127.0.0.1:80x"}) {
    EXPECT_TRUE(refused([&] { parse(text); }, {"listen", "'" + std::string(text) + "'"}));
  }
  EXPECT_TRUE(refused([] { parse(std::string("127.0.0.1") + '\0'); }, {"no address"}));
}

}  // namespace
}  // namespace kvferry::test
