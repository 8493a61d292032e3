"""Spools on a fake clock, byte for byte as the native core writes them. Times are nanoseconds from
the start, and so are ticks."""

import json
import struct

from gilmon.spool import layout
from gilmon.spool.layout import Chunk
from support.made_up import START

# Ticks never start at zero.
FIRST_TICKS = 1 << 40


def chunk(kind, data):
    return struct.pack("<II", kind, len(data)) + data if data else b""


def note(kind, **fields):
    return chunk(Chunk.NOTES, json.dumps({"note": kind, **fields}).encode() + b"\n")


def heartbeat(time):
    return chunk(Chunk.HEARTBEAT, struct.pack("<4q", FIRST_TICKS + time, time, START + time, 0))


def beginning(threads, file="/project/train.py", lines=range(1, 10), has_gil=True):
    """`threads` maps ids to names. Stack N stands at line N of the file."""
    identity = {"pid": min(threads), "name": "train.py", "parent_pid": 0, "host": "", "cwd": "/"}
    identity |= {"recording": "made up", "package": "/gilmon", "switch_interval_ns": 5_000_000}
    flags = dict.fromkeys(("is_worker", "gil_disabled", "calls"), False)
    if not has_gil:
        flags |= {"gil_disabled": True, "records_pauses": True}
    parts = [layout.MAGIC, struct.pack("<H", layout.VERSION), note("process", **identity, **flags)]
    parts += [note("thread", tid=tid, ticks=0, name=name, new=0) for tid, name in threads.items()]
    parts.append(note("code", id=99, file=str(file), function="work"))
    parts += [note("stack", id=line, frames=[99, line]) for line in lines]
    return b"".join([*parts, heartbeat(0)])


def events(rows):
    """Of (time, kind, tid)."""
    if not rows:
        return b""
    words, previous = [], rows[0][0]
    for time, kind, tid in rows:
        words.append(tid << 2 | layout.GAP)
        if kind != layout.GAP:
            words.append(time - previous << 2 | kind)
            previous = time
    return chunk(Chunk.EVENTS, struct.pack(f"<q{len(words)}I", FIRST_TICKS + rows[0][0], *words))


def samples(rows, instruction=0):
    """Of (time, kind, tid, stack)."""
    packed = (
        struct.pack("<qIIIHH", FIRST_TICKS + t, tid, s, 0, instruction, k) for t, k, tid, s in rows
    )
    return chunk(Chunk.SAMPLES, b"".join(packed))


def marks(rows):
    """Of (time, kind, tid, value)."""
    packed = (struct.pack("<qII", FIRST_TICKS + t, tid << 8 | k, v) for t, k, tid, v in rows)
    return chunk(Chunk.MARKS, b"".join(packed))


def blocks(rows):
    """Of (began, ended, tid, waker, stack). Each was woken 8 ns before it ended."""
    packed = (
        struct.pack("<qqIIII", FIRST_TICKS + ended, FIRST_TICKS + began, tid, waker, stack, 8)
        for began, ended, tid, waker, stack in rows
    )
    return chunk(Chunk.BLOCKS, b"".join(packed))


def pause(began, time, tid, kind, culprit=0, *, spun=0, spent=None, lag=0, yields=0, seen_at=None):
    """One that ended at that time or, with the stack that it was `seen_at`, a sighting."""
    spent = time - began if spent is None else spent
    figures = (0, 0, 0) if seen_at else (spent, spun, lag)
    ids = tid, culprit, kind, bool(seen_at), seen_at or 0, yields
    data = struct.pack("<5q6I", FIRST_TICKS + time, FIRST_TICKS + began, *figures, *ids)
    return chunk(Chunk.PAUSES, data)


def stop(time):
    return heartbeat(time) + note("stop", ticks=FIRST_TICKS + time, switch_interval_ns=5_000_000)


def folder(parent, data):
    """A recording that `gilmon.load` and `merge` take."""
    path = parent / "trace.json.spool-1"
    path.mkdir(exist_ok=True)
    (path / "main.gil").write_bytes(data)
    return path
