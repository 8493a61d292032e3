"""Writes Chrome JSON, plain or gzipped."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gilmon.formats import summary_cache
from gilmon.formats.byte_stream import BLOCK_BYTES
from gilmon.messages import progress


def write_json(
    path: Path, header: dict[str, Any], parts: Iterable[Iterable[bytes | bytearray]], summary: bytes
) -> None:
    """Each of `parts` is some whole events, separated by commas, in any number of pieces."""
    with path.open("wb") as file:
        file.write(summary_cache.opening(summary, 0) if summary else b"{")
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
            file.write(summary_cache.opening(summary, size))


def compress(plain: Path, packed: Path) -> None:
    with (
        plain.open("rb") as source,
        packed.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel=2, fileobj=raw) as target,
        progress("Compressing", plain.stat().st_size) as advance,
    ):
        while block := source.read(BLOCK_BYTES):
            advance(target.write(block))
