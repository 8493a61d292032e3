#include "sample/diagnosis.h"

#include <algorithm>
#include <cstdio>

#include "unwind/symbols.h"

namespace gilmon {
namespace {

// Of more threads than this at one place, such as an idle pool's, the rest are only counted.
constexpr size_t kMostAlike = 4;

// Names come from the program and must not steer the terminal.
std::string printable(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char byte) { return byte < ' ' || byte == 127; }, '?');
  // U+0080 to U+009F are control characters too.
  for (size_t at = 0; (at = text.find('\xC2', at)) != std::string::npos; ++at) {
    if (at + 1 < text.size() && (text[at + 1] & 0xE0) == 0x80) text.replace(at, 2, "?");
  }
  return text;
}

std::string describe_deadlock(const LockOwners& owners, const ThreadRegistry& threads) {
  std::string text;
  for (const uint32_t tid : find_cycle(owners)) {
    text += text.empty() ? " Deadlock: " : "; ";
    text += label(tid, threads) + " is blocked on a lock that " + label(owners.at(tid), threads) +
            " holds";
  }
  return text.empty() ? text : text + ".";
}

const char* what_the_holder_does(const Contenders& contenders) {
  if (contenders.hindrance == Hindrance::kGil) return " holds the GIL";
  return contenders.hindrance == Hindrance::kLaggard ? " keeps the world from stopping"
                                                     : " has stopped the world";
}

std::string describe_gil(const Contenders& gil, const ThreadRegistry& threads) {
  std::string waiting;
  for (const uint32_t tid : gil.waiters) {
    waiting += (waiting.empty() ? "" : ", ") + label(tid, threads);
  }
  const std::string holder =
      gil.holder != 0 ? label(gil.holder, threads) + what_the_holder_does(gil) + ". " : "";
  if (!waiting.empty()) return holder + "Waiting for it: " + waiting + ".";
  return holder + (gil.hindrance == Hindrance::kGil ? "Nobody is waiting for the GIL."
                                                    : "The GIL is off, and no thread is stopped.");
}

struct Place {
  std::string state;
  std::vector<NativeFrame> native;
  std::vector<PythonFrame> python;
};

Place place_of(const PythonThread& thread, const Standing& standing, StackReader& reader,
               const ThreadRegistry& threads) {
  const Contenders& gil = standing.gil;
  Place place;
  if (thread.tid == gil.holder) place.state += what_the_holder_does(gil);
  const bool waits = std::count(gil.waiters.begin(), gil.waiters.end(), thread.tid) != 0;
  if (waits) {
    place.state += gil.hindrance == Hindrance::kGil ? " waits for the GIL" : " is in that stop";
  }
  if (const auto owner = standing.owners.find(thread.tid); owner != standing.owners.end()) {
    place.state += " waits for a lock that " + label(owner->second, threads) + " holds";
  } else if (!waits && standing.on_locks.count(thread.tid) != 0) {
    place.state += " waits for a lock, a queue or an event";
  }
  if (const std::optional<BlockedState> blocked = reader.states.blocked_state(thread.tid)) {
    const std::string syscall = syscall_name(blocked->syscall);
    place.state += syscall.empty() ? ", blocked" : ", blocked in " + syscall;
    place.native = reader.blocked_stack(thread.tid, *blocked);
  } else {
    place.state += ", running";
    if (thread.tid == gil.holder) place.native = gil.holder_frames;
  }
  constexpr size_t kMaxFrames = 24;
  place.native.resize(std::min(place.native.size(), kMaxFrames));
  place.python = reader.python_stack(thread.state).value_or(PythonStack{}).frames;
  return place;
}

std::string lines_of(const std::vector<PythonFrame>& frames) {
  std::string text;
  for (const PythonFrame& frame : frames) {
    text += "    " +
            printable(frame.function + " (" + frame.file + ":" + std::to_string(frame.line) + ")") +
            "\n";
  }
  return text;
}

std::string lines_of(const std::vector<Symbol>& symbols) {
  std::string text;
  for (const Symbol& symbol : symbols) {
    const std::string library = symbol.library.empty() ? "" : " [" + symbol.library + "]";
    text += "    " + printable(symbol.function + library) + "\n";
  }
  return text;
}

}  // namespace

std::string seconds(int64_t nanoseconds) {
  char text[32];
  std::snprintf(text, sizeof text, "%.1f s", static_cast<double>(nanoseconds) / kSecond);
  return text;
}

std::string long_hold(const Contenders& contenders, int64_t nanoseconds) {
  const std::string what =
      contenders.hindrance == Hindrance::kGil ? "one hold of the GIL" : "one stop of the world";
  return what + " has kept a thread waiting for " + seconds(nanoseconds);
}

std::string long_deadlock(int64_t nanoseconds) {
  return "threads have been deadlocked for " + seconds(nanoseconds);
}

std::string label(uint32_t tid, const ThreadRegistry& threads) {
  return printable(threads.name(tid)) + " (thread " + std::to_string(tid) + ")";
}

std::string describe(const Standing& standing, StackReader& reader, const ThreadRegistry& threads) {
  const uint32_t holder = standing.gil.holder;
  std::string text =
      describe_gil(standing.gil, threads) + describe_deadlock(standing.owners, threads) + "\n";
  std::vector<PythonThread> all = reader.frames.threads();
  std::stable_partition(all.begin(), all.end(),
                        [&](const PythonThread& thread) { return thread.tid == holder; });
  std::map<std::string, size_t> alike;
  size_t left_out = 0;
  for (const PythonThread& thread : all) {
    if (threads.name(thread.tid).rfind("gilmon-", 0) == 0 && thread.tid != holder) continue;
    const Place place = place_of(thread, standing, reader, threads);
    const std::string python = lines_of(place.python);
    if (!python.empty() && ++alike[place.state + python] > kMostAlike) {
      ++left_out;
      continue;
    }
    text += "  " + label(thread.tid, threads) + place.state + ":\n";
    text += lines_of(symbolize(place.native)) + python;
  }
  if (left_out != 0) text += "  And " + std::to_string(left_out) + " more, at the same places.\n";
  return text;
}

}  // namespace gilmon
