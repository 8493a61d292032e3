#include "os/cpu_quota.h"

#include <cstdlib>

#include "os/procfs.h"

namespace gilmon {
namespace {

// The path that /proc/PID/cgroup gives in the first line that has this text just before it.
std::optional<std::string> group_after(const std::string& groups, const std::string& text) {
  const size_t found = groups.find(text + "/");
  if (found == std::string::npos) return std::nullopt;
  const size_t start = found + text.size();
  return groups.substr(start, groups.find('\n', start) - start);
}

std::optional<CpuQuota> quota_in(const std::string& folder, bool is_version_1) {
  // With no limit, version 1 has a quota of -1, and version 2 has "max".
  const std::string text = read_file(folder + (is_version_1 ? "/cpu.cfs_quota_us" : "/cpu.max"));
  char* rest = nullptr;
  const int64_t quota = std::strtoll(text.c_str(), &rest, 10);
  if (quota <= 0) return std::nullopt;
  const std::string period_text = is_version_1 ? read_file(folder + "/cpu.cfs_period_us") : rest;
  const int64_t period = std::strtoll(period_text.c_str(), nullptr, 10);
  if (period <= 0) return std::nullopt;
  const uint64_t throttled = status_field(read_file(folder + "/cpu.stat"), "nr_throttled ", 10);
  return CpuQuota{quota, period, static_cast<int64_t>(throttled)};
}

double cores_of(const CpuQuota& quota) {
  return static_cast<double>(quota.quota_us) / static_cast<double>(quota.period_us);
}

}  // namespace

std::optional<CpuQuota> cpu_quota(const Target& target) {
  const std::string groups = "\n" + read_file(target.path("cgroup"));
  std::optional<std::string> group;
  for (const char* controllers : {":cpu:", ":cpu,cpuacct:", ":cpuacct,cpu:"}) {
    if (!group) group = group_after(groups, controllers);
  }
  const bool is_version_1 = group.has_value();
  const std::string root = is_version_1 ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup";
  // In a container the root may be its own group, and then the lower folders do not exist.
  std::string path = is_version_1 ? *group : group_after(groups, "\n0::").value_or("");
  std::optional<CpuQuota> tightest;
  for (;; path.resize(path.rfind('/'))) {
    const std::optional<CpuQuota> quota = quota_in(root + path, is_version_1);
    if (quota && (!tightest || cores_of(*quota) < cores_of(*tightest))) tightest = quota;
    if (path.size() <= 1) return tightest;
  }
}

}  // namespace gilmon
