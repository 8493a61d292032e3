"""Reads a trace file's bytes, and inflates them if the file is gzipped."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gilmon.errors import UnreadableError

# A block is small enough for its events to stay in the CPU's cache while they are sorted into
# columns.
BLOCK_BYTES = 1 << 18
# This limits one event, and also the text before or after the events. In real traces these are
# thousands of times smaller.
MAX_PIECE_BYTES = 64 << 20
# Real traces shrink 10 to 30 times.
MAX_INFLATION = 250
INFLATION_GRACE_BYTES = 256 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS


def read_blocks(path: Path, advance: Callable[[int], None] = lambda size: None) -> Iterator[bytes]:
    """Yields the file's contents in blocks, and tells `advance` how many bytes each read took."""
    with path.open("rb") as file:
        is_gzip = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
        yield from _inflated(path, file, advance) if is_gzip else _plain(file, advance)


def _plain(file: BinaryIO, advance: Callable[[int], None]) -> Iterator[bytes]:
    while block := file.read(BLOCK_BYTES):
        advance(len(block))
        yield block


def _inflated(path: Path, file: BinaryIO, advance: Callable[[int], None]) -> Iterator[bytes]:
    """Stops quietly where the data is cut off or damaged. The parser then finds it truncated."""
    inflater = zlib.decompressobj(_GZIP_WINDOW)
    produced = 0
    data = b""
    while True:
        if not data:
            data = file.read(BLOCK_BYTES // 16)
            advance(len(data))
        try:
            block = inflater.decompress(data, BLOCK_BYTES)
        except zlib.error:
            return
        if not block and not data:
            return
        produced += len(block)
        if produced > max(INFLATION_GRACE_BYTES, MAX_INFLATION * file.tell()):
            raise UnreadableError(path, f"it inflates to over {MAX_INFLATION} times its size")
        if block:
            yield block
        data = inflater.unconsumed_tail
        if inflater.eof:  # Another member may follow, as after `cat a.gz b.gz`.
            data = inflater.unused_data
            inflater = zlib.decompressobj(_GZIP_WINDOW)
