"""The folder in which a recording lives until it becomes a trace, and after a kill."""

import json
import os
import re
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gilmon.errors import ignoring
from gilmon.paths import writing

_NAME = re.compile(r"(.+)\.spool-[\w-]+")
_MANIFEST = "manifest"
_PLAIN_FORK = ".fork.gil"


def _host() -> str:
    return os.uname().nodename if sys.platform == "linux" else ""


def is_alive(pid: int) -> bool:
    with ignoring(OSError):
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2]
        return not state.startswith((b"Z", b"X"))
    return False


def _is_recording(pid: int) -> bool:
    """A child that has gone on to exec another program keeps its pid, and loses our threads."""
    with ignoring(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with ignoring(OSError):
                if Path(f"/proc/{pid}/task/{thread}/comm").read_bytes() == b"gilmon-writer\n":
                    return True
    return False


@dataclass(frozen=True)
class SpoolFolder:
    path: Path

    @classmethod
    def create(cls, target: Path) -> "SpoolFolder":
        """Beside the trace, where it outlives the machine's /tmp, and private to the user."""
        with writing(target):
            folder = cls(target.with_name(f"{target.name}.spool-{os.urandom(4).hex()}"))
            try:
                folder.path.mkdir(0o700)
                # By the file system's clock, since it is compared with the times of files.
                began_ns = folder.path.stat().st_ctime_ns
                folder.update(target=target.name, host=_host(), pid=os.getpid(), began_ns=began_ns)
            except BaseException:
                folder.remove()
                raise
        return folder

    @classmethod
    def at(cls, path: Path) -> "SpoolFolder | None":
        return cls(path) if _NAME.fullmatch(path.name) and cls(path).main.is_file() else None

    @classmethod
    def all_in(cls, folder: Path, prefix: str = "") -> "list[SpoolFolder]":
        found = []
        for name in sorted(os.listdir(folder)):
            with ignoring(OSError):  # Another user's, or just finished.
                if name.startswith(prefix) and (spool := cls.at(folder / name)):
                    found.append(spool)
        return found

    @property
    def main(self) -> Path:
        return self.path / "main.gil"

    def child(self, pid: int, is_plain_fork: bool) -> Path:
        ending = _PLAIN_FORK if is_plain_fork else ".gil"
        return self.path / f"child-{pid}-{os.urandom(4).hex()}{ending}"

    @staticmethod
    def pid_of(child: Path) -> int:
        digits = child.name.split("-")[1]
        return int(digits) if digits.isdecimal() else 0

    def plain_forks(self) -> list[Path]:
        """The children that came from os.fork. Such a one may be a daemon, and outlive the rest."""
        return [path for path in self.children() if path.name.endswith(_PLAIN_FORK)]

    def running_forks(self) -> list[int]:
        """But for the one that has asked for the trace to be written."""
        pids = map(self.pid_of, self.plain_forks())
        return [
            pid for pid in pids if _is_recording(pid) and pid != self.manifest().get("last_pid")
        ]

    def children(self) -> list[Path]:
        return sorted(self.path.glob("child-*.gil"))

    def torch_traces(self) -> list[Path]:
        return sorted(self.path.glob("torch-*.json"))

    def next_torch_trace(self) -> Path:
        return self.path / f"torch-{len(self.torch_traces()):05}.json"

    def manifest(self) -> dict[str, Any]:
        manifest = None
        with ignoring(OSError, ValueError):
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
        return manifest if isinstance(manifest, dict) else {}

    def update(self, **fields: object) -> None:
        draft = self.path / f"{_MANIFEST}.new"
        draft.write_text(json.dumps(self.manifest() | fields))
        draft.replace(self.path / _MANIFEST)

    @property
    def target(self) -> Path:
        """The trace that this was to become."""
        fallback = self.path.name.rpartition(".spool-")[0]
        return self.path.parent / Path(str(self.manifest().get("target", fallback))).name

    @property
    def modified_ns(self) -> int:
        return max(path.stat().st_mtime_ns for path in (self.main, *self.plain_forks()))

    @property
    def began_ns(self) -> int:
        began = self.manifest().get("began_ns")
        return began if isinstance(began, int) else time.time_ns()

    def owner_has_died(self) -> bool:
        """Whether its first process is known to have ended."""
        manifest = self.manifest()
        pid = manifest.get("pid")
        return manifest.get("host") == _host() and isinstance(pid, int) and not is_alive(pid)

    def is_orphaned(self) -> bool:
        """Whether it is left to a forked child to write the trace."""
        return self.main.exists() and (
            bool(self.manifest().get("is_orphaned")) or self.owner_has_died()
        )

    def is_abandoned(self) -> bool:
        return self.owner_has_died() and not self.running_forks()

    def remove(self) -> None:
        # Renamed first, so that no child can start a file in it meanwhile.
        doomed = self.path.with_name(f".{self.path.name}.removing")
        with ignoring(OSError):
            self.path.rename(doomed)
        for path in (doomed, self.path):
            shutil.rmtree(path, ignore_errors=True)
