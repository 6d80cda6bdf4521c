// Runs a thread on the cores that are next to a device, so that the memory which it touches first
// comes from that device's NUMA node. Unlike mbind, this is allowed in a default container, and it
// leaves a policy that the user has set with numactl in force.
#pragma once

#include <sched.h>

#include <optional>
#include <string>
#include <string_view>

namespace kvferry::detail {

/// Parses a list as the kernel writes it, such as "0-15,32-47". Stops at anything else.
cpu_set_t parse_core_list(std::string_view list);

/// The cores next to the PCI device at `address`, such as "0000:3b:00.0". None if that is unknown.
cpu_set_t cores_near(const std::string& address);

/// Within this scope the thread runs on `cores`, unless it is not allowed any of them.
class AffinityScope {
 public:
  explicit AffinityScope(const cpu_set_t& cores);
  ~AffinityScope();
  AffinityScope(const AffinityScope&) = delete;
  AffinityScope& operator=(const AffinityScope&) = delete;
  AffinityScope(AffinityScope&&) = delete;
  AffinityScope& operator=(AffinityScope&&) = delete;

 private:
  std::optional<cpu_set_t> previous_;
};

}  // namespace kvferry::detail
