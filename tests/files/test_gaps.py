"""Damage and limits: what is missing acquits nobody, and what is too large is refused."""

import os
import struct

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
from support import made_up, made_up_spool, reports
from support.made_up_spool import events, heartbeat

import gilmon
from gilmon.spool import layout
from gilmon.spool.folder import MAX_MANIFEST_BYTES
from gilmon.spool.layout import ACQUIRE, RELEASE, WAIT, Chunk

MS = 10**6
THREADS = {100: "MainThread", 101: "logger"}


def turn(number, is_stalled=False):
    """100 ms of a recording, with a stall of 80 ms or none."""
    rows = [(1, ACQUIRE, 101), (2, WAIT, 100), (82, RELEASE, 101)] * is_stalled
    rows += [(ms, ACQUIRE if ms % 2 else RELEASE, 100) for ms in range(83, 99)]
    timed = [((100 * number + ms) * MS, kind, tid) for ms, kind, tid in rows]
    return events(timed) + heartbeat(100 * (number + 1) * MS)


def report_of(tmp_path, *turns, ending=True):
    last = made_up_spool.stop(100 * len(turns) * MS) * ending
    data = b"".join([made_up_spool.beginning(THREADS), *turns, last])
    return gilmon.load(made_up_spool.folder(tmp_path, data)).to_dict()


DAMAGE = {
    "a zeroed header": lambda data: bytes(12) + data[12:],
    "a size beyond the file": lambda data: data[:4] + struct.pack("<I", 2**31) + data[8:],
    "a hole in the events": lambda data: data[:16] + bytes(32) + data[48:],
    "bytes left out": lambda data: data[3:],
    # gilmon 0.3 wrote such chunks in the first second of a sandbox's clock.
    "no base time": lambda data: made_up_spool.chunk(Chunk.EVENTS, data[20:-40]) + data[-40:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_stall_is_a_gap(tmp_path, damage):
    report = report_of(tmp_path, turn(0), DAMAGE[damage](turn(1, is_stalled=True)), turn(2))
    assert report["verdict"] == "unknown"
    assert 100 <= report["processes"][0]["unrecorded_ms"] < 190
    assert "cannot tell" in report["headline"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_stall_after_the_damage_is_found_and_not_diluted(tmp_path, damage):
    report = report_of(tmp_path, turn(0), DAMAGE[damage](turn(1)), turn(2, is_stalled=True))
    assert (report["verdict"], report["holders"][0]["caused_wait_ms"]) == ("contended", 80)
    # A hole leaves the chunk's first time, up to which nothing is missing.
    gap_ms = 18 if "hole" in damage else 103
    assert report["time"]["total_ms"] == pytest.approx(300 - gap_ms, abs=0.1)
    assert f"gaps of {gap_ms} ms" in reports.message(report, "incomplete")


def test_a_window_beside_the_gap_is_whole(tmp_path):
    report_of(tmp_path, turn(0), DAMAGE["a zeroed header"](turn(1)), turn(2))
    verdicts = [
        gilmon.load(tmp_path, between=part).to_dict()["verdict"]
        for part in ((0, 0.09), (0.11, 0.19))
    ]
    assert verdicts == ["not_contended", "unknown"]


def test_a_spool_that_ends_inside_a_chunk_is_not_one_that_ends_after_it(tmp_path):
    assert report_of(tmp_path, turn(0), ending=False)["verdict"] == "not_contended"
    cut_off = report_of(tmp_path, turn(0), turn(1, is_stalled=True)[:50], ending=False)
    assert cut_off["verdict"] == "unknown"


def test_a_child_that_cannot_be_read_is_not_passed_over(tmp_path):
    report_of(tmp_path, turn(0))
    (tmp_path / "trace.json.spool-1/child-5-0.gil").touch()
    os.mkfifo(tmp_path / "trace.json.spool-1/child-6-0.gil")
    assert gilmon.load(tmp_path).to_dict()["verdict"] == "not_contended"
    (tmp_path / "trace.json.spool-1/child-5-0.gil").write_bytes(bytes(4096))
    report = gilmon.load(tmp_path).to_dict()
    assert report["verdict"] == "unknown"
    assert "child-5-0.gil" in reports.message(report, "incomplete")


def test_a_trace_that_is_cut_off_before_its_waits(tmp_path):
    data = made_up.write(tmp_path / "trace.json", made_up.stalled_loop()).read_bytes()
    (tmp_path / "trace.json").write_bytes(data[: data.index(b'"GIL wait"')])
    assert gilmon.load(tmp_path / "trace.json").to_dict()["verdict"] == "unknown"


@pytest.mark.parametrize("kind", [Chunk.NOTES, Chunk.EVENTS, Chunk.SAMPLES, Chunk.HEARTBEAT, 99])
def test_a_huge_chunk_is_refused_unread(tmp_path, kind):
    size, beginning = 768 << 20, made_up_spool.beginning(THREADS)
    folder = made_up_spool.folder(tmp_path, beginning + struct.pack("<II", kind, size))
    os.truncate(folder / "main.gil", len(beginning) + 8 + size)
    with pytest.raises(gilmon.GilmonError, match=f"over {layout.MAX_CHUNK_BYTES >> 20} MiB"):
        gilmon.load(folder)


@pytest.mark.parametrize(
    ("text", "reason"),
    [(b"[" * 10**6, "nested"), (b" " * (MAX_MANIFEST_BYTES + 1), "over 16 MiB")],
    ids=["deep", "large"],
)
def test_a_manifest_beyond_the_limits_is_refused_and_troubles_no_neighbour(box, text, reason):
    report_of(box.folder, turn(0))
    (box / "trace.json.spool-1/manifest").write_bytes(text)
    assert reason in box.refusal("report", "trace.json")
    box.run("import gilmon\nwith gilmon.trace(): pass")
    assert box.report()["verdict"] == "not_contended"


def test_a_deeply_nested_note_costs_only_itself(tmp_path):
    deep = made_up_spool.chunk(Chunk.NOTES, b'{"note": "hang", "x": ' + b"[" * 10**6 + b"\n")
    assert report_of(tmp_path, deep + turn(0, is_stalled=True))["verdict"] == "contended"


def test_a_recording_with_no_event_at_all_has_lost_them(tmp_path):
    assert report_of(tmp_path, heartbeat(100 * MS))["verdict"] == "unknown"


def test_a_pftrace_that_is_cut_between_two_packets(tmp_path):
    data = made_up.write(tmp_path / "whole.pftrace", made_up.stalled_loop()).read_bytes()
    assert "incomplete" not in reports.kinds(gilmon.load(tmp_path / "whole.pftrace").to_dict())
    packets = Trace.FromString(data).packet
    for count in range(len(packets) // 2, len(packets), 7):
        (tmp_path / "cut.pftrace").write_bytes(Trace(packet=packets[:count]).SerializeToString())
        report = gilmon.load(tmp_path / "cut.pftrace").to_dict()
        assert report["verdict"] != "not_contended"
        assert "cut off" in reports.message(report, "incomplete")
