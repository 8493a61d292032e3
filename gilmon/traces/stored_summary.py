"""The summary stored at the head of a JSON trace, so that a report need not read the events.

It is only a cache: another version of gilmon, or a file whose size has changed, ignores it.
"""

import base64
import os
import re
import zlib
from pathlib import Path

from gilmon.traces.byte_stream import is_gzip, read_blocks
from gilmon.traces.chrome.reader import MAX_PIECE_BYTES
from gilmon.traces.events import SUMMARY_KEY
from gilmon.version import VERSION

_MAX_BYTES = 256 << 20
_START = f'{{"{SUMMARY_KEY}":"{VERSION} '.encode()
_SIZE_DIGITS = 15
_SIZE = re.compile(rb"(\d{%d}) " % _SIZE_DIGITS)


def opening(summary: bytes, file_size: int) -> bytes:
    """The start of a JSON object. Its length does not depend on `file_size`."""
    packed = base64.b64encode(zlib.compress(summary, 1))
    if len(packed) > MAX_PIECE_BYTES // 2:  # The reader of the events would refuse such a head.
        return b"{"
    return b'%b%0*d %b",\n' % (_START, _SIZE_DIGITS, file_size, packed)


def read_summary(path: Path) -> bytes | None:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > 4 and is_gzip(file):
            file.seek(-4, os.SEEK_END)
            size = int.from_bytes(file.read(), "little")
    text = bytearray()
    for block in read_blocks(path):
        text += block
        if not text.startswith(_START) or len(text) > _MAX_BYTES:
            return None
        if (end := text.find(b'"', max(len(_START), len(text) - len(block)))) >= 0:
            break
    else:
        return None
    stated = _SIZE.match(text, len(_START))
    # gzip keeps the size modulo 2^32.
    if stated is None or (int(stated[1]) - size) % 2**32:
        return None
    try:
        inflater = zlib.decompressobj()
        summary = inflater.decompress(base64.b64decode(text[stated.end() : end]), _MAX_BYTES)
    except (ValueError, zlib.error):
        return None
    return summary if inflater.eof else None
