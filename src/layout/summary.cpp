// Implements `kvferry::plan`, which describes a copy without running it.
#include <ostream>
#include <sstream>

#include "kvferry/plan.hpp"
#include "layout/election.hpp"
#include "layout/plan.hpp"

namespace kvferry {
namespace {

using namespace detail;

void print_inclusive(std::ostream& out, std::int64_t first, std::int64_t last) {
  out << first;
  if (last != first) out << '-' << last;
}

void print_layers(std::ostream& out, const std::vector<int>& layers) {
  for (std::size_t first = 0, next = 1; first < layers.size(); first = next++) {
    while (next < layers.size() && layers[next] == layers[next - 1] + 1) ++next;
    if (first > 0) out << ',';
    print_inclusive(out, layers[first], layers[next - 1]);
  }
}

void print_box(std::ostream& out, const PlaneSpec& spec, const Box& box) {
  out << spec.name << ", layers ";
  print_layers(out, box.layers);
  out << ", heads ";
  print_inclusive(out, box.heads.start, box.heads.stop - 1);
  if (spec.state) {
    out << ", state";
    return;
  }
  const std::int64_t tokens = spec.tokens_per_row;
  out << ", tokens ";
  print_inclusive(out, box.rows.first * tokens, (box.rows.at(box.rows.count - 1) + 1) * tokens - 1);
  if (!box.rows.contiguous()) {
    out << " (" << box.rows.run * tokens << " of every " << box.rows.period * tokens << ')';
  }
}

}  // namespace

PlanSummary plan(std::span<const Span> sources, const Span& destination) {
  const std::vector<SpanPtr> from = Access::data(sources);
  const SpanData& to = *Access::data(destination);
  const std::vector<Share> shares = elect_local(from, to);
  PlanSummary summary;
  summary.plan_bytes = Plan::copy(from, shares, to).image().size();
  std::ostringstream text;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    summary.bytes += shares[i].bytes;
    summary.source_bytes.push_back(shares[i].bytes);
    for (const Box& box : shares[i].boxes) {
      text << "source " << i << ": ";
      print_box(text, from[i]->spec(box.plane), box);
      text << '\n';
    }
  }
  summary.text = std::move(text).str();
  return summary;
}

}  // namespace kvferry
