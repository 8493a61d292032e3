// The limit that a container, or any other cgroup, puts on a process's CPU time.
#pragma once

#include <optional>

#include "os/target.h"

namespace gilmon {

struct CpuQuota {
  // All processes of the group together may run for `quota_us` in each period.
  int64_t quota_us;
  int64_t period_us;
  // In how many periods so far they used that up, and were stopped until the next.
  int64_t throttled_periods;
};

// That of the process's cgroup or of one above it, whichever is the tightest.
std::optional<CpuQuota> cpu_quota(const Target& target);

}  // namespace gilmon
