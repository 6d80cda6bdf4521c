// Runs seeded schedules against the protocol. Usage: simulator [SCHEDULES [FIRST_SEED]]
#include <charconv>
#include <cstdint>
#include <exception>
#include <iostream>
#include <span>
#include <string_view>

#include "transfer/protocol/simulator/schedule.hpp"

namespace {

bool parse(std::string_view text, std::uint64_t& number) {
  const auto [end, status] = std::from_chars(text.begin(), text.end(), number);
  return status == std::errc{} && end == text.end();
}

}  // namespace

int main(int count, char** words) {
  const std::span arguments(words + 1, words + count);
  std::uint64_t schedules = 10'000;
  std::uint64_t first = 0;
  if (arguments.size() > 2 || (!arguments.empty() && !parse(arguments[0], schedules)) ||
      (arguments.size() == 2 && !parse(arguments[1], first))) {
    std::cerr << "usage: simulator [SCHEDULES [FIRST_SEED]]\n";
    return 2;
  }
  kvferry::test::SimulationTotals totals;
  for (std::uint64_t seed = first; seed - first < schedules; ++seed) {
    try {
      kvferry::test::run_schedule(seed, totals);
    } catch (const std::exception& error) {
      std::cout << "seed " << seed << ": " << error.what() << '\n';
      return 1;
    }
  }
  std::cout << schedules << " schedules kept the rules: " << totals.steps << " steps and "
            << totals.faults << " faults; " << totals.succeeded << " receives succeeded and "
            << totals.failed << " failed\n";
  const bool tried_both = totals.succeeded > schedules && totals.failed > schedules / 10;
  return schedules < 1000 || tried_both ? 0 : 1;
}
