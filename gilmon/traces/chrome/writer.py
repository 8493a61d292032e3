"""Writes Chrome JSON, plain or gzipped."""

import contextlib
import gzip
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gilmon.messages import progress
from gilmon.traces import stored_summary
from gilmon.traces.byte_stream import BLOCK_BYTES


def write_json(
    path: Path, header: dict[str, Any], parts: Iterable[Iterable[bytes | bytearray]], summary: bytes
) -> None:
    """Each of `parts` is some whole events, separated by commas, in any number of pieces."""
    with path.open("wb") as file:
        file.write(stored_summary.opening(summary, 0) if summary else b"{")
        for key, value in header.items():
            file.write(f"{json.dumps(key)}: {json.dumps(value)},\n".encode())
        file.write(b'"traceEvents": [')
        separator = b"\n"
        for part in parts:
            begun = False
            for piece in part:
                if not begun and piece.strip():
                    file.write(separator)
                    begun, separator = True, b",\n"
                file.write(piece)
        file.write(b"\n]}\n")
        if summary:
            size = file.tell()
            file.seek(0)
            file.write(stored_summary.opening(summary, size))


def add_summary(path: Path, summary: bytes) -> None:
    """To a file that `write_json` wrote with none."""
    with _rewriting(path) as (source, target):
        source.seek(len(b"{"))
        size = len(stored_summary.opening(summary, 0)) + path.stat().st_size - source.tell()
        target.write(stored_summary.opening(summary, size))
        shutil.copyfileobj(source, target, BLOCK_BYTES)


def compress(path: Path) -> None:
    with (
        _rewriting(path) as (source, raw),
        gzip.GzipFile("", "wb", compresslevel=2, fileobj=raw) as target,
        progress("Compressing", path.stat().st_size) as advance,
    ):
        while block := source.read(BLOCK_BYTES):
            advance(target.write(block))


@contextlib.contextmanager
def _rewriting(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    rewritten = path.with_suffix(".new")
    with path.open("rb") as source, rewritten.open("wb") as target:
        yield source, target
    rewritten.replace(path)
