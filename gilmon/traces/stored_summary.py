"""Stores a summary at the head of a JSON trace, so that a report need not parse the events.

The summary is only a cache. It is used only if both the file's bytes and gilmon's code are exactly
those that it was made from.
"""

import base64
import functools
import re
import zlib
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from gilmon.paths import rank_in_name
from gilmon.traces.byte_stream import MAX_PIECE_BYTES, read_blocks
from gilmon.traces.events import CHECKSUM_KEY, SUMMARY_KEY

_MAX_BYTES = 256 << 20
_HEAD_BYTES = 128
_END = b',"%b":"%%08x"}\n' % CHECKSUM_KEY.encode()
_END_LENGTH = len(_END % 0)


@functools.cache
def _code_checksum() -> int:
    """Covers the whole package, so that nobody has to know which changes alter a summary."""

    def add_folder(folder: Any, checksum: int) -> int:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.name.endswith((".py", ".pyc")):
                checksum = zlib.crc32(entry.read_bytes(), checksum)
            elif entry.name != "__pycache__" and entry.is_dir():
                checksum = add_folder(entry, checksum)
        return checksum

    return add_folder(resources.files("gilmon"), 0)


def _summary_prefix(name: str) -> bytes:
    """Returns the text that stands before the summary in a file of this name.

    It includes the rank in the name, because a trace that does not state its rank takes it from
    there, and renaming the file then changes its summary.
    """
    return f'"{SUMMARY_KEY}":"{_code_checksum():08x} {rank_in_name(Path(name))} '.encode()


def with_summary(
    first: bytes, members: Iterable[bytes], summary: bytes, name: str
) -> Iterator[bytes]:
    """Yields a JSON object with the summary, these members and a checksum, for a file of this name.

    `first` is a short member that goes before the summary, or is empty.
    """
    packed = base64.b64encode(zlib.compress(summary, 1))
    head = b"{" + first
    if len(packed) <= MAX_PIECE_BYTES // 2:  # The reader of the events would refuse a longer head.
        head += b'%b%b",\n' % (_summary_prefix(name), packed)
    yield head
    checksum = zlib.crc32(head)
    for piece in members:
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield _END % checksum


def read_summary(path: Path) -> bytes | None:
    blocks = read_blocks(path)
    start = _summary_prefix(path.name)
    head = b""
    for block in blocks:
        head += block
        offset = head.find(start, 0, _HEAD_BYTES)
        if (offset < 0 and len(head) >= _HEAD_BYTES) or len(head) > MAX_PIECE_BYTES:
            return None
        if offset >= 0 and (packed := re.compile(rb'([^"]*)"').match(head, offset + len(start))):
            break
    else:
        return None
    checksum = 0
    last = head
    for block in blocks:
        if len(block) < _END_LENGTH:
            last += block
        else:
            checksum = zlib.crc32(last, checksum)
            last = block
    if last[-_END_LENGTH:] != _END % zlib.crc32(last[:-_END_LENGTH], checksum):
        return None
    try:
        inflater = zlib.decompressobj()
        summary = inflater.decompress(base64.b64decode(packed[1]), _MAX_BYTES)
    except (ValueError, zlib.error):
        return None
    return summary if inflater.eof else None
