"""A file as people really have it reads like the clean one; what is no trace is refused."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from support import made_up, made_up_spool, public_traces, reports
from support.sandbox import ROOT

import gilmon
from gilmon.loading import load_job
from gilmon.report import Report
from gilmon.spool import layout
from gilmon.traces import byte_stream, contents, stored_summary
from gilmon.traces.chrome.reader import JsonTrace

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """Of more than one block."""
    return made_up.write(
        tmp_path_factory.mktemp("clean") / "trace.json", made_up.stalled_loop(1500)
    )


def shuffled(trace):
    random.Random(0).shuffle(trace["traceEvents"])
    return json.dumps(trace, sort_keys=True).encode()


def with_odd_events(trace):
    trace["traceEvents"][5:5] = [
        {},
        {"ph": "X", "ts": "soon"},
        {"ph": "X", "cat": "gil", "name": 3},
    ]
    return json.dumps(trace).encode()


VARIANTS = {
    "gzip under another name": gzip.compress,
    "gzip in two members": lambda raw: gzip.compress(raw[:999]) + gzip.compress(raw[999:]),
    "byte-order mark": lambda raw: b"\xef\xbb\xbf" + raw,
    "utf-16": lambda raw: raw.decode().encode("utf-16"),
    "utf-16, big-endian": lambda raw: f"\ufeff{raw.decode()}".encode("utf-16-be"),
    "crlf after blank lines": lambda raw: b"\n\n" + raw.replace(b"\n", b"\r\n"),
    "pretty": lambda raw: json.dumps(json.loads(raw), indent=3).encode(),
    "re-ordered": lambda raw: shuffled(json.loads(raw)),
    "base last": lambda raw: json.dumps(dict(reversed(json.loads(raw).items()))).encode(),
    "bare array": lambda raw: json.dumps(json.loads(raw)["traceEvents"]).encode(),
    "trailing comma": lambda raw: raw.replace(b"\n]", b",\n]"),
    "odd events": lambda raw: with_odd_events(json.loads(raw)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_and_merges_like_the_clean_file(clean, box, variant):
    (box / "saved.txt").write_bytes(VARIANTS[variant](clean.read_bytes()))
    expected = gilmon.load(clean).to_dict()
    assert gilmon.load(box / "saved.txt").to_dict() == expected
    box.gilmon("merge", "saved.txt", "-o", "again.json")
    assert box.events("again.json")
    assert gilmon.load(box / "again.json").to_dict() == expected


@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (b'say "hi"', 'say "hi"'),
        (b'a", "b": {"c"}, {"d', 'a", "b": {"c"}, {"d'),
        (b"C:\\Users\\new", "C:\\Users\\new"),
        (b"ends in \\", "ends in \\"),
        (b"tab\there\x01\n", "tab\there\x01\n"),
        (b"bad \xff\xfe bytes", "bad \ufffd\ufffd bytes"),
        (b"valid \\u00e9 \xc3\xa9", "valid é é"),
    ],
)
def test_kinetos_invalid_strings(tmp_path, monkeypatch, block_bytes, written, meant):
    monkeypatch.setattr(byte_stream, "BLOCK_BYTES", block_bytes)
    event = b'\n {"ph": "X", "cat": "cpu_op", "name": "%b", "pid": 1, "tid": 1,\n'
    event += b' "ts": 5, "dur": 1, "args": {"Note": "%b"}}'
    events = [
        event % (b"before", b""),
        event % (written, b'a "quoted" word'),
        event % (b"after", b""),
    ]
    (tmp_path / "t.json").write_bytes(
        b'{"traceEvents": [%b], "traceName": "C:\\out.json"}' % b",".join(events)
    )
    source = JsonTrace(tmp_path / "t.json")
    read = [event for batch in source.whole_events() for event in batch]
    assert json.loads(b"[%b]" % b"".join(source.text())) == read
    assert [event["name"] for event in read] == ["before", meant, "after"]
    assert read[1]["args"] == {"Note": 'a "quoted" word'}
    assert (source.header, source.truncated) == ({"traceName": "C:\\out.json"}, False)


@pytest.mark.parametrize("name", ["cut.json", "cut.json.gz", "cut.pftrace"])
def test_a_truncated_file_gives_what_it_has_and_says_so(clean, box, name):
    box.gilmon("merge", clean, "-o", name)
    data = (box / name).read_bytes()
    (box / name).write_bytes(data[: len(data) * 9 // 10])
    report = box.report(name)
    assert "cut off" in reports.message(report, "incomplete")
    assert report["holders"][0]["thread"] == "logger"


def test_the_stored_summary_is_only_a_cache(clean, tmp_path):
    trace = json.loads(clean.read_bytes())
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e["name"] != "GIL wait"]
    (tmp_path / "edited.json").write_text(json.dumps(trace, separators=(",", ":")))
    assert gilmon.load(tmp_path / "edited.json").to_dict()["verdict"] == "not_contended"


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize("old", [b"logger", b"train.py"])
def test_an_edit_of_the_same_length_shows_in_the_report(clean, tmp_path, packed, old):
    (tmp_path / "same.json").write_bytes(packed(clean.read_bytes()))
    assert stored_summary.read_summary(tmp_path / "same.json")
    (tmp_path / "t.json").write_bytes(packed(clean.read_bytes().replace(old, b"x" * len(old))))
    report = gilmon.load(tmp_path / "t.json").in_full()
    assert "x" * len(old) in report
    assert old.decode() not in report


def test_an_edit_anywhere_voids_the_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(byte_stream, "BLOCK_BYTES", 500)
    path = made_up.write(tmp_path / "t.json", made_up.stalled_loop(2))
    data = path.read_bytes()
    assert stored_summary.read_summary(path)
    for position in range(len(data)):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        assert stored_summary.read_summary(path) is None


def test_a_change_to_the_analysis_voids_the_summary_with_no_new_version(clean, box):
    shutil.copytree(ROOT / "gilmon", box / "gilmon")
    assert (
        json.loads(box.gilmon("report", "--json", clean).out)["threads"][0]["acquisitions"] == 1500
    )
    source = box / "gilmon/analysis/views/threads.py"
    source.write_text(source.read_text().replace("holds.count, count)", "2 * holds.count, count)"))
    assert (
        json.loads(box.gilmon("report", "--json", clean).out)["threads"][0]["acquisitions"] == 3000
    )


def test_a_trace_that_is_renamed_to_a_rank_is_that_rank(clean, tmp_path):
    report = gilmon.load(shutil.copy(clean, tmp_path / "trace.rank3.json")).to_dict()
    assert report["processes"][0]["rank"] == 3


@pytest.mark.parametrize("variant", [*VARIANTS, "unescaped quotes", "cut off"])
def test_several_processes_read_a_file_as_one_does(clean, tmp_path, monkeypatch, variant):
    damage = {
        "unescaped quotes": lambda raw: raw.replace(b'"step 700"', b'"a "step""'),
        "cut off": lambda raw: raw[: len(raw) * 9 // 10],
    }
    (tmp_path / "t.json").write_bytes((VARIANTS | damage)[variant](clean.read_bytes()))
    monkeypatch.setattr(contents, "SHARE_BYTES", 1000)
    monkeypatch.setattr(byte_stream, "BLOCK_BYTES", 50_000)
    assert bool(contents._scan_together(tmp_path / "t.json", 3)) == (variant != "unescaped quotes")
    together = Report(load_job([tmp_path / "t.json"], "Main", False, cores=3))
    assert together.to_dict() == gilmon.load(tmp_path / "t.json", victim="Main").to_dict()


def test_what_one_of_them_cannot_read_is_refused_as_by_one(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "SHARE_BYTES", 1000)
    (tmp_path / "t.json").write_bytes(clean.read_bytes().replace(b'"format":2', b'"format":9'))
    with pytest.raises(gilmon.GilmonError, match="newer gilmon"):
        load_job([tmp_path / "t.json"], None, False, cores=3)


@pytest.mark.parametrize("name", ["merged.json", "merged.json.gz"])
def test_a_merged_file_stores_the_summary_that_its_events_give(box, name):
    for rank in range(3):
        loop = made_up.stalled_loop(stall=10 + rank, rank=rank, world_size=3, recording=str(rank))
        made_up.write(box / f"trace.rank{rank}.json", loop)
    box.gilmon("merge", ".", "-o", name)
    assert stored_summary.read_summary(box / name) is not None
    text = b"".join(byte_stream.read_blocks(box / name))
    (box / "edited.json").write_bytes(text + b"\n")
    assert stored_summary.read_summary(box / "edited.json") is None
    report = box.report(name)
    assert report == box.report("edited.json")
    assert [holder["rank"] for holder in report["holders"]] == [2, 1, 0]


def test_a_summary_too_large_to_read_past_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_summary, "MAX_PIECE_BYTES", 100)
    path = made_up.write(tmp_path / "trace.json", made_up.stalled_loop())
    assert "gilmonSummary" not in json.loads(path.read_bytes())
    assert gilmon.load(path).to_dict()["holders"][0]["thread"] == "logger"


def test_slices_alone_are_enough_and_their_cause_is_unknown(tmp_path):
    def gil(name, tid, ts, dur):
        return {
            "ph": "X",
            "cat": "gil",
            "name": name,
            "pid": 1,
            "tid": 50 + tid,
            "ts": ts,
            "dur": dur,
            "args": {"tid": tid},
        }

    events = [
        gil("GIL held", 2, 0, 30_000),
        gil("GIL wait", 1, 5_000, 26_000),
        gil("GIL held", 1, 31_000, 9),
    ]
    (tmp_path / "t.json").write_text(json.dumps(events))
    report = gilmon.load(tmp_path / "t.json").to_dict()
    (holder,) = report["holders"]
    assert (holder["cause"], holder["stack"], holder["caused_wait_ms"]) == ("unknown", [], 25)
    assert report["handoff_ms"] == 1


def endless(piece, first=b""):
    member = gzip.compress(piece * ((16 << 20) // len(piece)))
    return gzip.compress(b'{"traceEvents": [' + first) + member * 400


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "empty"),
        (lambda: b" \n", "empty"),
        (lambda: b"a,b\n1,2\n", "not a trace"),
        (lambda: random.Random(1).randbytes(5000), "not a trace"),
        (lambda: b"\n\x05\x00\x01\x02\x03\x04\xff\xff", "not a trace"),
        (lambda: b'{"name": "package"}', "not a trace"),
        (lambda: b"[1, 2, 3]", "not a trace"),
        (lambda: b'{"traceEvents": []}', "no GIL data"),
        (lambda: b'{"traceEvents": [{"args":' + b"[" * 200_000, "nested too deeply"),
        (lambda: b'{"a":' * 200_000 + b'{"traceEvents": []', "nested too deeply"),
        (lambda: endless(b" "), "inflates"),
        (lambda: endless(b"x", b'{"name": "'), "without a trace event"),
        (lambda: endless(b'{"ph":"i","name":"' + b"x" * 900 + b'"},'), "inflates"),
        (lambda: b'[{"ph":"M","name":"gilmon_process","args":{"format":3}}]', "newer gilmon"),
        (lambda: b'[{"ph":"M","name":"gilmon_process","args":{"format":1}}]', "damaged"),
    ],
)
def test_what_is_no_trace_gets_one_sentence(box, content, words):
    (box / "input.json").write_bytes(content())
    sentence = box.refusal("report", "input.json")
    assert words in sentence
    assert "input.json" in sentence


@pytest.mark.parametrize(
    "command",
    [
        "report missing.json",
        "report .",
        "report /dev/zero",
        "report CLEAN --victim nobody",
        "report CLEAN --html CLEAN",
        "merge CLEAN missing.json -o out.json",
        "merge CLEAN -o out.txt",
        "merge CLEAN -o /proc/nowhere/out.json",
        "diff CLEAN missing.json",
        "open missing.json",
    ],
)
def test_other_bad_input(box, clean, command):
    box.refusal(*command.replace("CLEAN", str(clean)).split())
    assert box.files() == []


def test_a_newer_spool_is_refused(box):
    shutil.copytree(DATA / "v1-killed.json.spool-1", box / "trace.json.spool-1")
    spool = box / "trace.json.spool-1/main.gil"
    spool.write_bytes(b"GILMON\x03\x00" + spool.read_bytes()[8:])
    assert "newer gilmon" in box.refusal("report", spool.parent)


def one_stall(*between, **options):
    """A spool in which the logger holds up the main thread at line 2 for 30 ms."""
    held = [(1000, layout.ACQUIRE, 2), (2000, layout.WAIT, 1)]
    handed_over = [(30_002_000, layout.RELEASE, 2), (30_003_000, layout.ACQUIRE, 1)]
    seen = [(time, layout.RUNNING, 2, 2) for time in range(100_000, 30_000_000, 300_000)]
    return b"".join(
        [
            made_up_spool.beginning({1: "MainThread", 2: "logger"}, **options),
            made_up_spool.events(held),
            *between,
            made_up_spool.events(handed_over),
            # Records that no lock orders may come late and in any order.
            made_up_spool.samples(seen[::-1]),
            made_up_spool.stop(40_000_000),
        ]
    )


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (made_up_spool.chunk(9, b"of a later release"), "chunk 9"),
        (made_up_spool.note("wakeup", tid=1), "note wakeup"),
        (made_up_spool.marks([(5000, 77, 2, 0)]), "mark 77"),
        (made_up_spool.samples([(5000, 88, 2, 3)]), "sample 88"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kind_of_record_from_a_later_release_is_skipped_and_named(tmp_path, record, name):
    plain = gilmon.load(made_up_spool.folder(tmp_path, one_stall())).to_dict()
    report = gilmon.load(made_up_spool.folder(tmp_path, one_stall(record))).to_dict()
    assert f"does not know ({name})" in reports.message(report, "incomplete")
    assert report["holders"][0]["caused_wait_ms"] == 30
    assert report | {"findings": []} == plain | {"findings": []}


@pytest.mark.parametrize(
    "saved", ["# coding: latin-1\ngröße()".encode("latin-1"), "\r\ngröße()\r\n".encode("utf-8-sig")]
)
def test_a_source_line_is_decoded_as_python_does(tmp_path, saved):
    (tmp_path / "train.py").write_bytes(saved)
    os.utime(tmp_path / "train.py", (0, 0))
    folder = made_up_spool.folder(tmp_path, one_stall(file=tmp_path / "train.py"))
    assert "größe()" in gilmon.load(folder).in_full()


@pytest.mark.parametrize("name", ["v1.json", "v1.pftrace", "v1-killed.json.spool-1"])
def test_files_of_format_1_open_whole(name):
    """Never regenerate these: they stand for what users have stored."""
    report = gilmon.load(DATA / name, victim="victim").to_dict()
    holder = report["holders"][0]
    assert (holder["thread"], holder["cause"], holder["holds"]) == ("worker", "blocked", 3)
    assert (holder["stack"][0]["function"], holder["stack"][0]["line"]) == ("<lambda>", 4)
    assert "usleep" in reports.native_names(holder)
    assert holder["caused_wait_ms"] == pytest.approx(66.165616, abs=0.001)
    assert [step["step"] for step in report["steps"]] == [0, 1, 2]
    assert gilmon.load(DATA / name).to_dict()["step_summary"]["count"] == 3


@pytest.mark.parametrize("name", ["v2-folded.json", "v2-folded.pftrace", "v2.json.spool-1"])
def test_files_of_format_2_open_whole(name):
    """Never regenerate these either. The figures come from the history behind them."""
    report = gilmon.load(DATA / name, victim="thread a").to_dict()
    caused = {(h["thread"], h["stack"][0]["line"]): h["caused_wait_ms"] for h in report["holders"]}
    assert caused == {
        ("thread b", 1): 4.520952,
        ("thread b", 2): 6.961,
        ("thread c", 1): 5.854248,
        ("thread c", 2): 6.235712,
    }
    victim = reports.thread(report, "thread a")
    assert (victim["waits"], victim["waited_ms"]) == (14, 31.923976)
    assert [step["gil_wait_ms"] for step in report["steps"]] == [0, 4.46624, 13.752656, 6.9316, 0]


@pytest.mark.parametrize("name", ["v2-blocks.json", "v2-blocks.pftrace", "v2-blocks.json.spool-1"])
def test_the_blocks_of_format_2_open_whole(name):
    report = gilmon.load(DATA / name).to_dict()
    (holder,) = report["holders"]
    assert (holder["thread"], holder["indirect_wait_ms"], holder["via"]) == (
        "scorer",
        12,
        ["prefetch"],
    )
    places = [(p["stack"][0]["line"], p["woken_by"], p["blocked_ms"]) for p in report["blocked_on"]]
    assert places == [(1, "prefetch", 46.8), (2, None, 1.2)]


@pytest.mark.parametrize("name", ["v2-loops.json", "v2-loops.pftrace", "v2-loops.json.spool-1"])
def test_the_event_loops_of_format_2_open_whole(name):
    (loop,) = gilmon.load(DATA / name).to_dict()["loops"]
    causes = [(c["kind"], round(c["frozen_ms"]), c["stack"][:1]) for c in loop["causes"][:3]]
    line = {"file": "/project/train.py", "function": "work"}
    assert causes == [
        ("callback", 40, [line | {"line": 3}]),
        ("gil", 20, [line | {"line": 4}]),
        ("run_queue", 4, []),
    ]


@pytest.mark.parametrize("name", ["v2-pauses.json", "v2-pauses.pftrace", "v2-pauses.json.spool-1"])
def test_the_pauses_of_format_2_open_whole(name):
    report = gilmon.load(DATA / name, victim="Main").to_dict()
    pauses = [(p["thread"], p["role"], p["caused_wait_ms"]) for p in report["pauses"]]
    assert pauses == [
        ("logger", "laggard", 30),
        ("sorter", "owner", 20),
        ("collector", "requester", 9),
    ]
    assert [site["spinning_ms"] for site in report["wait_sites"]] == [0, 5]


@pytest.mark.parametrize("name", ["v2-gaps.json", "v2-gaps.pftrace", "v2-gaps.json.spool-1"])
def test_the_gaps_and_quotas_of_format_2_open_whole(name):
    report = gilmon.load(DATA / name).to_dict()
    (process,) = report["processes"]
    assert (process["cpu_quota"], process["throttled_percent"]) == (0.5, 25)
    assert process["unrecorded_ms"] == pytest.approx(90, abs=0.001)
    assert report["holders"][0]["caused_wait_ms"] == pytest.approx(80, abs=0.001)
    assert any("torch's events are missing" in f["message"] for f in report["findings"])


@pytest.mark.parametrize("name", ["v2-gpu.json", "v2-gpu.pftrace", "v2-gpu.json.spool-1"])
def test_the_waits_for_a_gpu_of_format_2_open_whole(name):
    report = gilmon.load(DATA / name).to_dict()
    assert [place["device"] for place in report["blocked_on"]][:1] == [True]
    assert [holder["thread"] for holder in report["holders"]][:1] == ["logger"]
    assert report["lost_percent"] == pytest.approx(20, abs=0.05)
    assert report["lost_at_least_percent"] == pytest.approx(20, abs=0.05)
    assert report["wait_percent"] == pytest.approx(80, abs=0.05)


@pytest.mark.parametrize("name", ["v2-gaps.json", "v2-gaps.pftrace"])
def test_a_stored_trace_of_a_failed_run_outlasts_the_next_run(box, name):
    stored = Path(shutil.copy(DATA / name, box.folder))
    box.run(f"import gilmon\nwith gilmon.trace({name!r}): pass")
    assert (
        stored.with_suffix(f".earlier1{stored.suffix}").read_bytes() == (DATA / name).read_bytes()
    )


def test_every_new_trace_has_the_current_format(clean):
    assert b'"format":2' in clean.read_bytes()


def test_a_stored_file_with_muted_time_and_split_timestamps_opens_whole():
    """Format 1's optional parts: `rest_ns`, and the time in which torch.profiler was muted."""
    report = gilmon.load(DATA / "v1-muted-from-1970.json", victim="Main").to_dict()
    assert report["holders"][0]["caused_wait_ms"] == pytest.approx(10.000192, abs=1e-6)
    gpu = report["gpu"]
    assert (gpu["span_ms"], gpu["idle_ms"]) == (pytest.approx(44), pytest.approx(23))
    assert gpu["idle_in_gil_wait_ms"] == pytest.approx(10.000192, abs=1e-6)


@public_traces.needed
@public_traces.each
def test_a_torch_trace_alone_is_told_how_to_record(box, public_trace):
    assert "gilmon.trace()" in box.refusal("report", public_trace)


@public_traces.needed
@public_traces.each
@pytest.mark.thorough
def test_every_public_trace_merges_with_its_events_unchanged(box, public_trace):
    original = json.loads(gzip.decompress(public_trace.read_bytes()))
    made_up.write(box / "gil.json", public_traces.recording_for(original))
    box.gilmon("merge", public_trace, "gil.json", "-o", "merged.json")
    merged = json.loads((box / "merged.json").read_bytes())
    events, torchs = merged.pop("traceEvents"), original.pop("traceEvents")
    first = events.index(torchs[0])
    assert events[first : first + len(torchs)] == torchs
    assert {key: merged[key] for key in original} == original
    report = box.report("merged.json")
    assert report["verdict"] == "contended"
    assert report["steps"]
    assert (report["gpu"] is None) == ("gloo" in public_trace.name)
    box.gilmon("merge", "merged.json", "-o", "merged.pftrace")
    assert box.report("merged.pftrace") == report


def test_the_newest_run_at_an_output_path_is_the_one_read(tmp_path):
    def run(name, second, **facts):
        process = made_up.stalled_loop(
            start=made_up.START + second * 10**9, recording=name, **facts
        )
        os.utime(made_up.write(tmp_path / name, process), (second, second))

    run("t.json", 1)
    for size, second in ((4, 10), (2, 20)):
        for rank in range(size):
            run(f"t.rank{rank}.json", second, rank=rank, world_size=size)
    report = gilmon.load(tmp_path / "t.json").to_dict()
    assert [process["rank"] for process in report["processes"]] == [0, 1]
    assert "newer than t.json" in reports.message(report, "incomplete")
    assert "ranks 2-3" in reports.message(report, "skipped_file")


def test_separate_runs_are_called_so_and_merging_over_one_loses_nothing(box):
    for pid, name in enumerate(("a.json", "b.json"), 1):
        made_up.write(box / name, made_up.stalled_loop(recording=name, pid=pid))
    assert "gilmon diff" in reports.message(box.report("."), "mixed_runs")
    for _ in range(2):
        box.gilmon("merge", ".", "-o", "a.json")
        assert len(box.report("a.json")["processes"]) == 2


def test_runs_of_one_pid_at_the_same_time_stay_apart_in_a_merge(box):
    """As in two containers."""
    for name, stall in (("a.json", 30), ("b.json", 7)):
        made_up.write(box / name, made_up.stalled_loop(stall=stall, recording=name))
    box.gilmon("merge", "a.json", "b.json", "-o", "merged.json")
    for choice in ([], ["--victim", "Main"]):
        threads = box.report("merged.json", *choice)["threads"]
        assert sorted(round(thread["waited_ms"]) for thread in threads) == [0, 0, 70, 300]


def test_edits_that_no_recording_could_have_still_read_and_merge(box):
    trace = json.loads((DATA / "v2-folded.json").read_bytes())
    for event in trace["traceEvents"]:
        if event["name"] == "gilmon_process":
            event["args"]["threads"][0]["cpu_ns"] = 10**30
        elif event["name"].startswith("GIL held") and event["args"].pop("blame", None):
            event["dur"] *= 20
    (box / "edited.json").write_text(json.dumps(trace))
    box.gilmon("merge", "edited.json", "-o", "merged.json")
    assert reports.thread(box.report("merged.json"), "thread a")["waits"] == 14
