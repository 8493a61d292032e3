#include "os/procfs.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "hooks/event_log.h"

namespace gilmon {

namespace {

std::string read_whole(int descriptor) {
  constexpr size_t kOneLine = 256;
  std::string contents;
  char buffer[4096];
  for (ssize_t count; (count = pread(descriptor, buffer, sizeof buffer,
                                     static_cast<off_t>(contents.size()))) > 0;) {
    contents.append(buffer, static_cast<size_t>(count));
    // Only a long file comes in pieces, and each read makes the kernel write a short one afresh.
    if (contents.size() < kOneLine && contents.back() == '\n') break;
  }
  return contents;
}

std::string thread_path(uint32_t tid, const char* name, const Target& target) {
  return target.path("task/" + std::to_string(tid) + "/" + name);
}

}  // namespace

std::string read_file(const std::string& path) {
  Descriptor file;
  file.reset(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return read_whole(file.get());
}

std::string read_thread_file(uint32_t tid, const char* name, const Target& target) {
  return read_file(thread_path(tid, name, target));
}

std::vector<uint32_t> thread_ids(const Target& target) {
  Descriptor folder;
  folder.reset(open(target.path("task").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  std::vector<uint32_t> tids;
  alignas(dirent64) char buffer[4096];
  for (long size; (size = syscall(SYS_getdents64, folder.get(), buffer, sizeof buffer)) > 0;) {
    for (long at = 0; at < size; at += reinterpret_cast<dirent64*>(buffer + at)->d_reclen) {
      const auto tid = std::strtoul(buffer + at + offsetof(dirent64, d_name), nullptr, 10);
      if (tid != 0) tids.push_back(static_cast<uint32_t>(tid));
    }
  }
  return tids;
}

bool thread_exists(uint32_t tid, const Target& target) {
  if (!target.is_other()) return syscall(SYS_tgkill, getpid(), tid, 0) == 0;
  return access(thread_path(tid, "", target).c_str(), F_OK) == 0;
}

bool has_ended(pid_t process) {
  struct stat program{};
  return stat(Target{process}.path("exe").c_str(), &program) != 0 && errno == ENOENT;
}

uint32_t ThreadIds::outer(uint32_t inner) {
  if (!target_.is_nested) return inner;
  if (by_inner_.count(inner) == 0 || !thread_exists(by_inner_[inner], target_)) {
    by_inner_.clear();
    for (const uint32_t tid : thread_ids(target_)) {
      // The line has an id for each namespace, and the innermost last.
      const std::string status = read_thread_file(tid, "status", target_);
      const size_t last = status.rfind('\t', status.find('\n', status.find("NSpid:")));
      if (last != std::string::npos) by_inner_[std::strtoul(&status[last], nullptr, 10)] = tid;
    }
  }
  const auto found = by_inner_.find(inner);
  return found == by_inner_.end() ? 0 : found->second;
}

std::string FileReader::read(const std::string& path) {
  std::string contents = path == path_ ? read_whole(file_.get()) : "";
  if (!contents.empty()) return contents;
  file_.reset();
  file_.reset(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  path_ = path;
  return read_whole(file_.get());
}

std::string FileReader::read(uint32_t tid, const char* name) {
  return read(thread_path(tid, name, target));
}

uint64_t status_field(const std::string& status, const char* key, int base) {
  const size_t found = status.find(key);
  if (found == std::string::npos) return 0;
  return std::strtoull(status.c_str() + found + std::strlen(key), nullptr, base);
}

std::optional<SchedulerTimes> scheduler_times(const std::string& schedstat) {
  if (schedstat.empty()) return std::nullopt;
  char* rest = nullptr;
  const uint64_t cpu_ns = std::strtoull(schedstat.c_str(), &rest, 10);
  return SchedulerTimes{cpu_ns, std::strtoull(rest, nullptr, 10)};
}

bool ThreadStateReader::can_see_syscalls() {
  return !read_thread_file(current_tid(), "syscall").empty();
}

uint64_t ThreadStateReader::major_faults(uint32_t tid) {
  constexpr int kFieldsAfterName = 10;
  const std::string stat = files_.read(tid, "stat");
  size_t at = stat.rfind(')');
  for (int field = 0; field < kFieldsAfterName && at != std::string::npos; ++field) {
    at = stat.find(' ', at + 1);
  }
  return at == std::string::npos ? 0 : std::strtoull(&stat[at], nullptr, 10);
}

std::optional<BlockedState> ThreadStateReader::blocked_state(uint32_t tid) {
  if (!sees_syscalls_) {
    const std::string stat = files_.read(tid, "stat");
    const size_t state = stat.rfind(") ");
    if (state == std::string::npos || stat[state + 2] == 'R') return std::nullopt;
    return BlockedState{-1, 0, 0, 0};
  }
  // "running", or the call's number, its arguments, the stack pointer and the program counter.
  const std::string text = files_.read(tid, "syscall");
  std::vector<uint64_t> fields;
  char* end = nullptr;
  for (const char* cursor = text.c_str();; cursor = end) {
    const uint64_t field = std::strtoull(cursor, &end, 0);
    if (end == cursor) break;
    fields.push_back(field);
  }
  if (fields.size() < 3) return std::nullopt;
  return BlockedState{static_cast<long>(fields.front()), fields[1], fields[fields.size() - 2],
                      fields.back()};
}

}  // namespace gilmon
