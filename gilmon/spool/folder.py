"""Manages the folder that holds a recording until it becomes a trace, and after a kill."""

import json
import os
import re
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gilmon.errors import UnreadableError, ignoring, pass_on_interruption
from gilmon.paths import writing

MAX_MANIFEST_BYTES = 16 << 20
_NAME = re.compile(r"(.+)\.spool-[\w-]+")
_PLAIN_FORK = ".fork.gil"
# A live recording is written to every 50 ms, but NFS may show another host's file as it was a
# minute ago.
_ABANDONED_AFTER_NS = 90 * 10**9
# A program that restarts itself with exec keeps its pid, but gets a new image id.
_IMAGE_ID = os.urandom(8).hex()
_TMPDIR = os.environ.get("TMPDIR", "")


def _host() -> str:
    return os.uname().nodename if sys.platform == "linux" else ""


def _pid_namespace() -> str:
    """Returns the pid namespace, because containers can share a host's name but not its pids."""
    with ignoring(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _start_time(pid: int) -> int | None:
    """Returns when the process started, which tells it from a later one with the same pid.

    A restarted container gives out the same pids again.
    """
    with ignoring(OSError, IndexError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[19])
    return None


def is_alive(pid: int) -> bool:
    with ignoring(OSError):
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2]
        return not state.startswith((b"Z", b"X"))
    return False


def _is_recording(pid: int) -> bool:
    """Looks for gilmon's writer thread, which a child loses in exec although it keeps its pid."""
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
    def create(cls, target: Path, **manifest: object) -> "SpoolFolder":
        """Makes a private folder beside the trace, where it outlives the machine's /tmp."""
        with writing(target):
            folder = cls(target.with_name(f"{target.name}.spool-{os.urandom(4).hex()}"))
            try:
                folder.path.mkdir(0o700)
                # The time is by the file system's clock, since it is compared with the times of
                # files.
                began_ns = folder.path.stat().st_ctime_ns
                folder.update(
                    target=target.name,
                    host=_host(),
                    pid_namespace=_pid_namespace(),
                    pid=os.getpid(),
                    started=_start_time(os.getpid()),
                    image=_IMAGE_ID,
                    began_ns=began_ns,
                    **manifest,
                )
            except BaseException:
                folder.remove()
                raise
        return folder

    @classmethod
    def at(cls, path: Path) -> "SpoolFolder | None":
        return cls(path) if _NAME.fullmatch(path.name) and cls(path)._main_parts() else None

    @classmethod
    def all_in(cls, folder: Path, prefix: str | tuple[str, ...] = "") -> "list[SpoolFolder]":
        found = []
        for name in sorted(os.listdir(folder)):
            # The folder may be another user's, or may just have been removed.
            with ignoring(OSError):
                if name.startswith(prefix) and (spool := cls.at(folder / name)):
                    found.append(spool)
        return found

    @property
    def main(self) -> Path:
        return self.path / "main.gil"

    def _main_parts(self) -> list[Path]:
        return [part for part in (self.main, Path(f"{self.main}.old")) if part.is_file()]

    @property
    def refuge(self) -> Path:
        """Returns where the recording continues if the program deletes this folder."""
        return Path(_TMPDIR if os.path.isabs(_TMPDIR) else "/tmp", self.path.name)

    def as_seen_by(self, owner_pid: int) -> "SpoolFolder":
        """Returns this folder or, if it has moved, the one where the owner has its file open."""
        with ignoring(OSError):
            for number in () if self.path.is_dir() else os.listdir(f"/proc/{owner_pid}/fd"):
                with ignoring(OSError):
                    file = Path(os.readlink(f"/proc/{owner_pid}/fd/{number}"))
                    if file.parts[-2:] == self.main.parts[-2:]:
                        return SpoolFolder(file.parent)
        return self

    def destination(self, path: Path) -> Path:
        """Returns where to write a file that was meant for `path`, where this folder was created.

        If the program has renamed the folder that holds both, the file goes into the renamed one.
        """
        if not path.parent.is_dir() and not self.manifest().get("is_remade"):
            return self.path.parent / path.name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def child(self, pid: int, is_plain_fork: bool) -> Path:
        ending = _PLAIN_FORK if is_plain_fork else ".gil"
        return self.path / f"child-{pid}-{os.urandom(4).hex()}{ending}"

    @staticmethod
    def pid_of(child: Path) -> int:
        digits = child.name.split("-")[1]
        return int(digits) if digits.isdecimal() else 0

    def plain_forks(self) -> list[Path]:
        """Returns the spools of os.fork's children, which may be daemons and outlive the rest."""
        return [path for path in self.children() if path.name.endswith(_PLAIN_FORK)]

    def running_forks(self) -> list[int]:
        """Returns the forks that still record, except the one that has asked for the trace."""
        pids = map(self.pid_of, self.plain_forks())
        return [
            pid for pid in pids if _is_recording(pid) and pid != self.manifest().get("last_pid")
        ]

    def children(self) -> list[Path]:
        return sorted(path for path in self.path.glob("child-*.gil") if path.is_file())

    def torch_traces(self) -> list[Path]:
        return sorted(path for path in self.path.glob("torch-*.json") if path.is_file())

    def torch_trace(self, began_ticks: int) -> Path:
        return self.path / f"torch-{began_ticks:020}.json"

    @property
    def manifest_path(self) -> Path:
        return self.path / "manifest"

    def manifest(self) -> dict[str, Any]:
        """Returns {} if the manifest is unreadable, so one bad folder cannot block the others."""
        with ignoring(UnreadableError):
            return self.checked_manifest()
        return {}

    def checked_manifest(self) -> dict[str, Any]:
        """Returns the manifest, or an empty one, since a recording can do without it.

        Raises UnreadableError for a manifest beyond the limits, which cannot be gilmon's.
        """
        path = self.manifest_path
        manifest = None
        try:
            with ignoring(OSError, ValueError):
                if path.stat().st_size > MAX_MANIFEST_BYTES:
                    raise UnreadableError(path, f"it is over {MAX_MANIFEST_BYTES >> 20} MiB")
                manifest = json.loads(path.read_bytes()) if path.is_file() else None
        except RecursionError as error:
            pass_on_interruption(error)
            raise UnreadableError(path, "it is nested too deeply") from None
        return manifest if isinstance(manifest, dict) else {}

    def update(self, **fields: object) -> None:
        draft = Path(f"{self.manifest_path}.new")
        draft.write_text(json.dumps(self.manifest() | fields))
        draft.replace(self.manifest_path)

    @property
    def target(self) -> Path:
        """Returns the path of the trace that this recording was to become."""
        fallback = self.path.name.rpartition(".spool-")[0]
        return self.path.parent / Path(str(self.manifest().get("target", fallback))).name

    @property
    def modified_ns(self) -> int:
        return max(path.stat().st_mtime_ns for path in (*self._main_parts(), *self.plain_forks()))

    @property
    def began_ns(self) -> int:
        began = self.manifest().get("began_ns")
        return began if isinstance(began, int) else time.time_ns()

    def owner_has_died(self) -> bool:
        """Returns whether the recording's first process is known to have ended."""
        manifest = self.manifest()
        pid = manifest.get("pid")
        started = manifest.get("started")
        if not isinstance(pid, int) or not self._is_of_this_machine():
            return False
        if pid == os.getpid():
            return manifest.get("image") != _IMAGE_ID
        return not is_alive(pid) or started not in (None, _start_time(pid))

    def _is_of_this_machine(self) -> bool:
        manifest = self.manifest()
        namespace = _pid_namespace()
        is_ours = manifest.get("pid_namespace", namespace) == namespace
        return is_ours and manifest.get("host") == _host()

    def is_orphaned(self) -> bool:
        """Returns whether it is left to a forked child to write the trace."""
        return self.main.exists() and (
            bool(self.manifest().get("is_orphaned")) or self.owner_has_died()
        )

    def is_abandoned(self) -> bool:
        """Returns whether every process has stopped writing to the recording."""
        if self._is_of_this_machine():
            return self.owner_has_died() and not self.running_forks()
        return time.time_ns() - self.modified_ns > _ABANDONED_AFTER_NS

    @property
    def is_kept(self) -> bool:
        return self.path.name.endswith("-kept")

    def kept(self) -> "SpoolFolder":
        """Renames the folder, which tells the children that still run to stop writing into it."""
        with ignoring(OSError):
            return self if self.is_kept else SpoolFolder(self.path.rename(f"{self.path}-kept"))
        return self

    def kept_for(self, target: Path) -> "SpoolFolder":
        """Moves a recording that could not become `target` to where a report on that finds it."""
        folder = self.kept()
        with ignoring(OSError):
            folder.update(target=target.name)
            return folder.moved_to(target)
        return folder

    def moved_to(self, target: Path) -> "SpoolFolder":
        name = f"{target.name}.spool-{self.path.name.rpartition('.spool-')[2]}"
        try:
            return SpoolFolder(Path(shutil.move(self.path, target.with_name(name))))
        except OSError:
            if self._main_parts():  # A copy to another disk has failed half way.
                shutil.rmtree(target.with_name(name), ignore_errors=True)
            raise

    def remove(self) -> None:
        # The folder is renamed first, so that the children stop and none can start a file in it
        # meanwhile.
        renamed = self.path.with_name(f".{self.path.name}.removing")
        with ignoring(OSError):
            self.path.rename(renamed)
        for path in (renamed, self.path):
            shutil.rmtree(path, ignore_errors=True)
