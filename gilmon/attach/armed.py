"""Asks an armed process for its recording. csrc/attach/server.h is the other end."""

import contextlib
import os
import re
import socket
import struct
import threading
from pathlib import Path

from gilmon.attach.processes import Running
from gilmon.errors import GilmonError, reason_of
from gilmon.messages import notify
from gilmon.record.attach_server import address_prefix

_ANSWER_SECONDS = 3
_STOP_SECONDS = 10
_PEER = struct.Struct("iII")


def listening_addresses() -> list[str]:
    with contextlib.suppress(OSError):
        sockets = os.fsdecode(Path("/proc/net/unix").read_bytes())
        return list(dict.fromkeys(re.findall(r" @(gilmon/\d+/\w+)$", sockets, re.M)))
    return []


def addresses_of(process: Running, addresses: list[str]) -> list[str]:
    """Returns the addresses on which the process may be listening. There are several if containers
    share a network, or if someone poses as the process."""
    prefix = address_prefix(process.own_pid) if addresses else ""
    return [address for address in addresses if address.startswith(prefix)]


class _Stream:
    """Copies one spool to a file. The process itself never learns where that is."""

    def __init__(self, pid: int, address: str, spool: Path) -> None:
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._socket.settimeout(_ANSWER_SECONDS)
            self._socket.connect(f"\0{address}")
            peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
            # The peer's user is not checked: the kernel gives the one that it had when it began to
            # listen.
            if _PEER.unpack(peer)[0] != pid:
                raise ConnectionRefusedError
            self._socket.sendall(b"record\n")
            if not self._socket.recv(1, socket.MSG_PEEK):
                raise ConnectionRefusedError
            self._socket.settimeout(None)
            stack.pop_all()
        self.copier = threading.Thread(target=self._copy, args=(spool,), daemon=True)
        self.copier.start()

    def _copy(self, spool: Path) -> None:
        try:
            with contextlib.suppress(ConnectionError), spool.open("xb") as file:
                while data := self._socket.recv(1 << 20):
                    file.write(data)
                    file.flush()
        except OSError as error:
            notify(f"cannot write {spool} ({reason_of(error)}); that recording ends here.")
        self._hang_up()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def end(self, can_answer: bool) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(b"stop\n")
        self.copier.join(_STOP_SECONDS if can_answer else 0)
        self._hang_up()
        self.copier.join()
        self._socket.close()


class Armed:
    is_sampled = False

    def __init__(self, process: Running, addresses: list[str]) -> None:
        self._process = process
        self._addresses = addresses
        self._streams: dict[Path, _Stream] = {}

    @property
    def has_ended(self) -> bool:
        return not any(stream.copier.is_alive() for stream in self._streams.values())

    def argument(self, function: str, name: str) -> int | None:
        """Returns None. An armed process says what it is, so its stack need not be read."""
        return None

    def begin(self, spool: Path) -> None:
        for address in self._addresses:
            with contextlib.suppress(OSError):
                self._streams[spool] = _Stream(self._process.pid, address, spool)
                return
        raise GilmonError(f"process {self._process.pid} did not answer.")

    def end(self, spool: Path) -> None:
        if stream := self._streams.pop(spool, None):
            stream.end(can_answer=not self._process.is_stopped)

    def close(self) -> None:
        for spool in list(self._streams):
            self.end(spool)
