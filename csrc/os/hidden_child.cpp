#include "os/hidden_child.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "worker.h"

// This is clone() without a sanitizer's wrapper, which would take the go-between for a fork.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" int __clone(int (*function)(void*), void* stack, int flags, void* argument, ...);

namespace gilmon {
namespace {

constexpr size_t kStackBytes = 256 << 10;

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
  return pointers;
}

// The go-between uses the thread-local data of the thread that made it. So while it runs, that
// thread does nothing but this, which touches none.
void wait_for(pid_t pid) {
  while (syscall(SYS_wait4, pid, nullptr, __WALL, nullptr) < 0 && errno == EINTR) {
  }
}

}  // namespace

struct HiddenChild::Launch {
  Launch(Command given, int output) : command(std::move(given)) {
    posix_spawn_file_actions_init(&files);
    if (output >= 0) {
      posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    } else {
      posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    }
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    // A signal to the program's process group must not lose the trace. In the background, though,
    // drawing a progress bar would suspend the command, unless it blocks SIGTTOU.
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGTTOU);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  }
  ~Launch() {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  }
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  void spawn_and_wait() {
    pid_t pid = 0;
    error =
        posix_spawn(&pid, arguments[0], &files, &attributes, arguments.data(), variables.data());
    started.send();
    if (error == 0) wait_for(pid);
  }

  static int go_between(void* launch) {
    // If the program ends first, its memory and its files must not live on in here.
    syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL);
    static_cast<Launch*>(launch)->spawn_and_wait();
    return 0;
  }

  void run() {
    pthread_setname_np(pthread_self(), "gilmon-spawn");
    const pid_t pid = __clone(go_between, stack.data() + kStackBytes, CLONE_VM | CLONE_FILES, this);
    if (pid > 0) {
      wait_for(pid);
    } else {
      spawn_and_wait();  // An emulator allows no such child, and an ordinary one is better than
                         // none.
    }
    is_running = false;
    started.send();
  }

  Command command;
  const std::vector<char*> arguments = pointers_to(command.arguments);
  const std::vector<char*> variables = pointers_to(command.environment);
  posix_spawn_file_actions_t files{};
  posix_spawnattr_t attributes{};
  std::vector<char> stack = std::vector<char>(kStackBytes);
  Wakeup started;
  std::atomic<int> error{0};
  std::atomic<bool> is_running{true};
};

int HiddenChild::start(const Command& command, int output) {
  auto launch = std::make_shared<Launch>(command, output);
  try {
    const AllSignalsBlocked blocked;
    std::thread([launch] { launch->run(); }).detach();
  } catch (const std::system_error& error) {
    return error.code().value();
  }
  while (!launch->started.wait(kSecond)) {
  }
  launch_ = std::move(launch);
  return launch_->error;
}

bool HiddenChild::is_running() const { return launch_ != nullptr && launch_->is_running; }

}  // namespace gilmon
