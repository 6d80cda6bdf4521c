#include "transfer/agent/monitor.hpp"

#include <algorithm>
#include <iomanip>
#include <locale>
#include <sstream>
#include <utility>

namespace kvferry::detail {
namespace {

constexpr std::size_t kMaxLogLineBytes = 4096;
constexpr Duration kRefusalLineInterval = std::chrono::seconds(1);
constexpr std::size_t kMaxLoggedFallbacks = 64;
constexpr std::array kRoles{"send", "receive"};

std::size_t index_of(Role role) { return role == Role::sender ? 0 : 1; }

/// How many bytes at the start of `text` encode a control character, or a line or paragraph
/// separator, in UTF-8. 0 for any other character.
std::size_t control_bytes(std::string_view text) {
  const auto byte = [&](std::size_t at) -> unsigned {
    return at < text.size() ? static_cast<unsigned char>(text[at]) : 0U;
  };
  if (byte(0) < 0x20 || byte(0) == 0x7F) return 1;
  if (byte(0) == 0xC2 && byte(1) >= 0x80 && byte(1) < 0xA0) return 2;
  return text.starts_with("\u2028") || text.starts_with("\u2029") ? 3 : 0;
}

std::string escape_controls(std::string_view text) {
  std::string line;
  for (std::size_t to_escape = 0; !text.empty(); text.remove_prefix(1)) {
    if (to_escape == 0) to_escape = control_bytes(text);
    if (to_escape == 0) {
      line += text.front();
      continue;
    }
    const unsigned code = static_cast<unsigned char>(text.front());
    line += concat("\\x", std::hex, code / 16, code % 16);
    --to_escape;
  }
  return line;
}

void declare(std::ostream& out, std::string_view name, const char* type, const char* help) {
  out << "# HELP kvferry_agent_" << name << ' ' << help << "\n# TYPE kvferry_agent_" << name << ' '
      << type << '\n';
}

template <typename Value>
void sample(std::ostream& out, std::string_view name, const std::string& labels, Value value) {
  out << "kvferry_agent_" << name << '{' << labels << "} " << value << '\n';
}

}  // namespace

void Monitor::log(LogLevel level, std::string_view text) const noexcept {
  if (!log_) return;
  try {
    log_(level, escape_controls(text.substr(0, kMaxLogLineBytes)));
  } catch (...) {  // NOLINT(bugprone-empty-catch): a broken log must not stop transfers.
  }
}

void Monitor::record(Role role, const action::Finish& finish) {
  const std::optional<Error>& error = finish.error;
  if (error)
    log(error->code() == ErrorCode::cancelled ? LogLevel::info : LogLevel::warning, error->what());
  const std::scoped_lock lock(mutex_);
  RoleCounters& counts = by_role_.at(index_of(role));
  ++counts.transfers.at(error ? static_cast<std::size_t>(error->code()) : kResults.size() - 1);
  counts.chunks += finish.stats.chunks;
  if (error) return;
  for (std::size_t path = 0; path < kPaths.size(); ++path) {
    if (finish.stats.path == kPaths.at(path)) counts.bytes.at(path) += finish.stats.bytes;
  }
  for (std::size_t lane = 0; lane < kLanes.size(); ++lane) {
    if (finish.stats.lane == kLanes.at(lane)) counts.lane_bytes.at(lane) += finish.stats.bytes;
  }
  counts.wait.add(finish.stats.wait_seconds);
  counts.move.add(finish.stats.move_seconds);
}

void Monitor::record(const action::ReportLoss& loss) {
  log(loss.orderly ? LogLevel::info : LogLevel::warning,
      concat("the connection ", loss.role == Role::sender ? "from " : "to ", loss.peer,
             " has ended: ", loss.reason));
  const std::scoped_lock lock(mutex_);
  by_role_.at(index_of(loss.role)).peers_lost += loss.orderly ? 0 : 1;
}

void Monitor::record_refusal(const std::string& peer, const std::string& reason) {
  ++refusals_;
  const Time now = Clock::now();
  if (now < next_refusal_line_) {
    ++unlogged_refusals_;
    return;
  }
  next_refusal_line_ = now + kRefusalLineInterval;
  const std::uint64_t others = std::exchange(unlogged_refusals_, 0);
  log(LogLevel::warning,
      concat("a connection from ", peer, " was refused: ", reason,
             others == 0 ? "" : concat(" (and ", others, " more since the last such line)")));
}

void Monitor::record_fallback(const std::string& slower, const std::string& cause) {
  const std::string line = concat("transfers fall back to ", slower, ": ", cause);
  if (logged_fallbacks_.size() < kMaxLoggedFallbacks && logged_fallbacks_.insert(line).second)
    log(LogLevel::warning, line);
}

void Monitor::Histogram::add(double seconds) {
  ++counts.at(
      static_cast<std::size_t>(std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()));
  sum += seconds;
}

void Monitor::Histogram::print(std::ostream& out, std::string_view name,
                               const std::string& labels) const {
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    out << "kvferry_agent_" << name << "_bucket{" << labels << ",le=\"";
    if (i < kBounds.size()) {
      out << kBounds.at(i);
    } else {
      out << "+Inf";
    }
    out << "\"} " << (total += counts.at(i)) << '\n';
  }
  sample(out, concat(name, "_sum"), labels, sum);
  sample(out, concat(name, "_count"), labels, total);
}

std::string Monitor::exposition(const std::string& address, const AgentStats& now) const {
  const std::array<RoleCounters, 2> by_role = [this] {
    const std::scoped_lock lock(mutex_);
    return by_role_;
  }();
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << std::setprecision(15);
  const std::string agent = "agent=\"" + address + "\"";

  const auto gauge = [&](const char* name, const char* help, std::uint64_t value) {
    declare(out, name, "gauge", help);
    sample(out, name, agent, value);
  };
  gauge("open_transfers", "Sends and receives that have not ended.", now.open_transfers);
  gauge("connections", "Connections to and from peers.", now.connections);
  gauge("arena_bytes", "Staging memory.", now.arena_bytes);
  gauge("arena_bytes_in_use", "Staging memory that chunks hold.", now.arena_bytes_in_use);
  declare(out, "refused_connections_total", "counter",
          "Connections that were turned away at the port.");
  sample(out, "refused_connections_total", agent, refusals_.load());

  const auto family = [&](const char* name, const char* type, const char* help, const auto& print) {
    declare(out, name, type, help);
    for (std::size_t role = 0; role < kRoles.size(); ++role)
      print(name, concat(agent, ",role=\"", kRoles.at(role), '"'), by_role.at(role));
  };
  const auto each = [&](const char* name, const std::string& labels, const char* label,
                        const auto& names, const auto& values) {
    for (std::size_t i = 0; i < names.size(); ++i)
      sample(out, name, concat(labels, ',', label, "=\"", names.at(i), '"'), values.at(i));
  };
  family("transfers_total", "counter", "Transfers that have ended.",
         [&](auto name, const auto& labels, const RoleCounters& counts) {
           each(name, labels, "result", kResults, counts.transfers);
         });
  family("bytes_total", "counter", "The payload of transfers that succeeded.",
         [&](auto name, const auto& labels, const RoleCounters& counts) {
           each(name, labels, "path", kPaths, counts.bytes);
         });
  family("lane_bytes_total", "counter", "The same payload, by the lane that carried it.",
         [&](auto name, const auto& labels, const RoleCounters& counts) {
           each(name, labels, "lane", kLanes, counts.lane_bytes);
         });
  family("chunks_total", "counter", "Transport operations of transfers that have ended.",
         [&](auto name, const auto& labels, const RoleCounters& counts) {
           sample(out, name, labels, counts.chunks);
         });
  family("peers_lost_total", "counter", "Connections that broke, fell silent or were refused.",
         [&](auto name, const auto& labels, const RoleCounters& counts) {
           sample(out, name, labels, counts.peers_lost);
         });
  family("wait_seconds", "histogram", "Of a transfer that succeeded: until cells began to move.",
         [&](auto name, const auto& labels, const RoleCounters& counts) {
           counts.wait.print(out, name, labels);
         });
  family("move_seconds", "histogram", "Of a transfer that succeeded: from then to its end.",
         [&](auto name, const auto& labels, const RoleCounters& counts) {
           counts.move.print(out, name, labels);
         });
  return std::move(out).str();
}

}  // namespace kvferry::detail
