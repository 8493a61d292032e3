// Runs a command so that the program cannot take it for a child of its own.
//
// wait() does not see a child whose end sends no signal, and the program gets no SIGCHLD for it.
// But exec() makes any child an ordinary one. So a go-between of that kind, which shares our memory
// and so costs no copy of it, starts the command and waits for it. It has to stay to the end, or a
// program that is the first process of its container would inherit the command.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace gilmon {

struct Command {
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
};

class HiddenChild {
 public:
  // The command's stdout is `output`, or /dev/null if that is negative. It gets a process group of
  // its own, and outlives this object and this process. Returns zero or an errno.
  int start(const Command& command, int output);
  bool is_running() const;

 private:
  struct Launch;
  std::shared_ptr<Launch> launch_;
};

}  // namespace gilmon
