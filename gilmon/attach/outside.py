"""Samples a process that knows nothing of gilmon. It must run the very build of Python that we do:
then all that we know of our own interpreter holds for that one too, at another address."""

import contextlib
import ctypes
import itertools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from gilmon.attach import refusals
from gilmon.attach.processes import Running
from gilmon.errors import GilmonError, reason_of
from gilmon.record.extension import PACKAGE, native, note

_INTERPRETER = re.compile(r"(?:lib)?python(\d+\.\d+t?)?")
_EXTENSION = re.compile(r"\.cpython-(3)(\d+t?)-")
_GPU_LIBRARIES = ("libcuda", "libamdhip", "libze_intel_gpu")
_LIBC = re.compile(r"libc[.-]")
# A file's first page identifies it: it is never written to, and it has the build id and the
# headers, which give each segment's size.
_FIRST_PAGE = 4096
# Only the variables that give a rank matter, and those are short.
_MOST_VARIABLES, _LONGEST_ENTRY = 4096, 64


@dataclass(frozen=True)
class _File:
    name: str
    base: int


def _mapped_files(maps: str) -> list[_File]:
    rows = (line.split(maxsplit=5) for line in maps.split("\n"))
    return [
        _File(os.path.basename(row[5]), int(row[0].partition("-")[0], 16))
        for row in rows
        if len(row) == 6 and int(row[2], 16) == 0 and row[5].startswith("/")
    ]


def _version(files: list[_File]) -> str | None:
    """Returns the version of Python that these mapped files belong to. It is empty if they do not
    say which, and None if the process is not Python."""
    found = [match[1] or "" for file in files if (match := _INTERPRETER.match(file.name))]
    found += [f"{m[1]}.{m[2]}" for file in files if (m := _EXTENSION.search(file.name))]
    return max(found, key=bool, default=None)


def _shift(memory: int, files: list[_File], own: _File) -> int | None:
    """Returns how much higher than ours the process has mapped the file `own`, or None if it has no
    copy of that file."""
    page = ctypes.string_at(own.base, _FIRST_PAGE)
    # Files with other names may be devices, which reading could disturb.
    for file in (file for file in files if file.name[:6] == own.name[:6]):
        if os.pread(memory, _FIRST_PAGE, file.base) == page:
            return file.base - own.base
    return None


def _address_of_environ(memory: int, files: list[_File], own: list[_File]) -> int | None:
    """The variable is in the interpreter or in libc, whichever was mapped last below it."""
    address = ctypes.addressof(ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ"))
    shift = _shift(memory, files, [file for file in own if file.base <= address][-1])
    return None if shift is None else address + shift


class Outside:
    is_sampled = True

    def __init__(self, process: Running, command: list[str], is_armed: bool) -> None:
        self._process = process
        self._memory = -1
        self._environ: int | None = None
        try:
            self._recorder: native.OutsideRecorder | None = self._start(command)
        except (GilmonError, OSError, RuntimeError) as error:
            self.close()
            if not process.is_alive:
                raise refusals.no_such_process(process.pid) from error
            if isinstance(error, PermissionError):
                raise self._forbidden(is_armed) from error
            if isinstance(error, GilmonError):
                raise
            raise GilmonError(f"cannot read process {process.pid}: {reason_of(error)}.") from error
        self._preamble = note(
            "process",
            pid=process.pid,
            name=process.script,
            parent_pid=0,
            host=os.uname().nodename,
            recording="",
            is_worker=False,
            gil_disabled=False,
            switch_interval_ns=self._recorder.switch_interval_ns(),
            cwd=process.link("cwd") or "/",
            package=PACKAGE,
            calls=False,
            python=list(sys.version_info[:3]),
        )

    def _forbidden(self, is_armed: bool) -> GilmonError:
        """Returns the error for a process that we may not read. A shell or a `tee` among a job's
        processes gets an UnknownError, since it is not worth telling the user about."""
        name = os.path.basename(self._process.command[0])
        error = refusals.no_permission(self._process, is_armed)
        return error if is_armed or _INTERPRETER.match(name) else refusals.UnknownError(str(error))

    def _start(self, command: list[str]) -> "native.OutsideRecorder":
        process = self._process
        # The maps are checked before the memory is opened, because Yama forbids only the latter.
        if _version(_mapped_files(os.fsdecode(process.path("maps").read_bytes()))) is None:
            raise refusals.NotPythonError(process)
        self._memory = os.open(process.path("mem"), os.O_RDONLY)
        files = _mapped_files(process.read("maps"))
        version = _version(files) or ""
        if version.endswith("t"):
            raise refusals.without_gil(process)
        own = _mapped_files(os.fsdecode(Path("/proc/self/maps").read_bytes()))
        interpreter = [file for file in own if file.base <= native.interpreter_address()][-1]
        if (shift := _shift(self._memory, files, interpreter)) is None:
            raise refusals.other_build(process, version, command)
        if "t" in sys.abiflags:
            raise refusals.without_gil(process)
        self._environ = _address_of_environ(self._memory, files, own)
        libcs = (file for file in own if _LIBC.match(file.name))
        has_our_libc = any(_shift(self._memory, files, libc) is not None for libc in libcs)
        is_nested = process.own_pid != process.pid
        recorder = native.OutsideRecorder(process.pid, self._memory, shift, is_nested, has_our_libc)
        if not recorder.was_running():
            del recorder  # It must stop before its descriptor is closed.
            raise refusals.not_started(process)
        return recorder

    @property
    def has_ended(self) -> bool:
        return self._recorder is None or self._recorder.has_ended()

    def argument(self, function: str, name: str) -> int | None:
        return self._recorder.argument(function, name) if self._recorder else None

    def environment(self) -> dict[str, str]:
        """Returns the variables as they are now. /proc has only those that it was started with."""
        entries: list[bytes] = []
        with contextlib.suppress(OSError, OverflowError, TypeError):
            (first,) = memoryview(os.pread(self._memory, 8, self._environ or 0)).cast("P")
            table = os.pread(self._memory, 8 * _MOST_VARIABLES, first)
            for entry in itertools.takewhile(bool, memoryview(table).cast("P")):
                entries.append(os.pread(self._memory, _LONGEST_ENTRY, entry).partition(b"\0")[0])
        return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)

    def begin(self, spool: Path) -> None:
        try:
            if self._recorder:
                files = _mapped_files(self._process.read("maps"))
                has_a_gpu = any(file.name.startswith(_GPU_LIBRARIES) for file in files)
                notes = self._preamble + note("device") * has_a_gpu
                self._recorder.open_spool(os.fsencode(spool), notes)
        except RuntimeError as error:
            raise GilmonError(f"cannot write {reason_of(error)}.") from error

    def end(self, spool: Path) -> None:
        if self._recorder:
            self._recorder.close_spool(os.fsencode(spool))

    def close(self) -> None:
        self._recorder = None
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = -1
