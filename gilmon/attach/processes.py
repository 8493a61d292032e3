"""What /proc says of other processes."""

import contextlib
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_OPTIONS_WITH_A_VALUE = ("-W", "-X")


@dataclass(frozen=True)
class Running:
    """A process, with the start time that tells it from a later process with the same pid."""

    pid: int
    started_ticks: int

    @classmethod
    def find(cls, pid: int) -> "Running | None":
        fields = _stat(pid)
        # The first thread can end before the others, and then looks like a zombie too.
        is_alive = fields and (fields[0] not in b"ZX" or int(fields[17]) > 1)
        return cls(pid, int(fields[19])) if is_alive else None

    @property
    def is_alive(self) -> bool:
        return Running.find(self.pid) == self

    @property
    def is_stopped(self) -> bool:
        return _stat(self.pid)[:1] in ([b"T"], [b"t"])

    @property
    def age_seconds(self) -> float:
        started = self.started_ticks / os.sysconf("SC_CLK_TCK")
        return time.clock_gettime(time.CLOCK_BOOTTIME) - started

    @cached_property
    def started_ns(self) -> int:
        """The latest Unix time at which the process can have started; the kernel rounds it down."""
        return time.time_ns() - int(1e9 * (self.age_seconds - 1 / os.sysconf("SC_CLK_TCK")))

    def path(self, name: str) -> Path:
        return Path(f"/proc/{self.pid}/{name}")

    def read(self, name: str) -> str:
        """Returns a file of /proc/PID, or "" if we may not read it or the process has ended."""
        with contextlib.suppress(OSError):
            return os.fsdecode(self.path(name).read_bytes())
        return ""

    def link(self, name: str) -> str:
        with contextlib.suppress(OSError):
            return os.readlink(self.path(name))
        return ""

    def status(self, key: str) -> list[int]:
        lines = (line for line in self.read("status").split("\n") if line.startswith(f"{key}:"))
        return [int(word) for word in next(lines, "").split()[1:]]

    @property
    def own_pid(self) -> int:
        """The pid by which the process knows itself, which in a container is another number."""
        return [self.pid, *self.status("NSpid")][-1]

    @property
    def command(self) -> list[str]:
        return self.read("cmdline").split("\0")[:-1] or [self.read("comm").strip()]

    @property
    def image(self) -> str:
        """A text that changes with each exec, since auxv has addresses that are chosen at
        random."""
        return self.link("exe") + self.read("auxv")

    @property
    def environment(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.read("environ").split("\0"))

    @property
    def script(self) -> str:
        interpreter, *arguments = self.command
        for before, word in zip(["", *arguments], arguments, strict=False):
            if word == "-c":
                break
            if not word.startswith("-") and before not in _OPTIONS_WITH_A_VALUE:
                return os.path.basename(word)
        return os.path.basename(interpreter) or "python"

    def shares(self, namespace: str) -> bool:
        """Returns whether the process is in the same namespace as we are, or True if we may not
        know."""
        theirs = self.link(f"ns/{namespace}")
        return not theirs or theirs == os.readlink(f"/proc/self/ns/{namespace}")


def _stat(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat that follow the process's name."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    return []


class FamilyTree:
    """The descendants of one process. It remembers each one's parent, so an orphan stays in its
    family, and on a large host only the new processes have to be read."""

    def __init__(self, root: Running) -> None:
        self._unrelated_pids: set[int] = set()
        # A parent comes before its children.
        self.parents: dict[Running, Running | None] = {root: None}

    def update(self) -> None:
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()}
        self._unrelated_pids &= pids
        living = [process for process in self.parents if process.pid in pids]
        new = pids - self._unrelated_pids - {process.pid for process in living} - {os.getpid()}
        children = defaultdict(list)
        for pid in sorted(new):
            if fields := _stat(pid):
                children[int(fields[1])].append(Running(pid, int(fields[19])))
        self.parents = {process: self.parents[process] for process in living}
        for parent in living:  # The list grows during the loop.
            for child in children.pop(parent.pid, ()):
                self.parents[child] = parent
                living.append(child)
        self._unrelated_pids |= {process.pid for rest in children.values() for process in rest}
