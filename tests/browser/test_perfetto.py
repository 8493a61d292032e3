"""The real Perfetto UI shows all that we wrote."""

import gzip
import http.client
import json
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from support import made_up, public_traces
from support.browser import Perfetto
from support.sandbox import PROGRAMS, ROOT

FORMATS = ["trace.json", "trace.json.gz", "trace.pftrace"]
COUNTS = "select category, count(*) from slice where dur >= 0 and category not null group by 1"


@pytest.fixture(scope="module")
def traced(module_box):
    module_box.python(PROGRAMS / "perfetto/busy_program.py")
    for name in FORMATS[1:]:
        module_box.gilmon("merge", "trace.json", "-o", name)
    return module_box


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize("name", FORMATS)
def test_every_slice_arrow_and_count_is_there(traced, ui, name):
    events = traced.events()
    ui.open(traced / name)
    assert ui.import_errors() == {}
    shown = dict(ui.rows(COUNTS))
    shown.pop("gil_metadata", None)
    if name == "trace.json.gz":
        del shown["gil_call"], shown["gil"]
        assert shown["cpu_op"] == sum(event.get("cat") == "cpu_op" for event in events)
    else:
        assert shown == Counter(event["cat"] for event in events if event["ph"] == "X")
    assert ui.value("select max(depth) from slice where category = 'gil'") == 0

    arrows = ui.rows("""
        select a.category, a.name like 'GIL held: %', b.name like 'GIL held%',
            a.ts < b.ts, a.track_id != b.track_id, count(*)
        from flow join slice a on a.id = slice_out join slice b on b.id = slice_in
        group by 1, 2, 3, 4, 5""")
    written = Counter(event["cat"] for event in events if event["ph"] == "s")
    ours = [row for row in arrows if row[0] == "gil"]
    assert {row[3:5] for row in ours} == {(1, 1)}
    assert sum(row[-1] for row in ours) == written["gil_handoff"] + written["gil_wake"]
    # A wake may leave any hold, and end in a wait.
    assert sum(row[-1] for row in ours if row[1:3] == (1, 1)) >= written["gil_handoff"] > 0
    assert sum(row[-1] for row in arrows if row[0] == "cpu_op") == written["fwdbwd"] > 0
    assert (
        ui.value(
            "select max(value) from counter join counter_track t on t.id = track_id "
            "where t.name = 'GIL waiters'"
        )
        >= 1
    )
    longest = (
        "select extract_arg(arg_set_id, '{}.stack') from slice where name like '%usleep%' limit 1"
    )
    assert "<lambda> (busy_program.py:" in ui.value(
        longest.format("debug" if "pftrace" in name else "args")
    )


@pytest.mark.parametrize("name", ["trace.json", "trace.pftrace"])
def test_a_block_is_a_slice_and_its_wake_an_arrow(box, ui, name):
    holds = [("MainThread", 0, 9, None), ("prefetch", 40, 51, None), ("MainThread", 52, 60, None)]
    blocks = [("MainThread", 10, 50, made_up.site(3, cause="unknown"), "prefetch")]
    process = made_up.process({"MainThread": 100, "prefetch": 101}, 60, holds, [], blocks=blocks)
    assert ui.open(made_up.write(box / name, process)).import_errors() == {}
    assert ui.rows("select name, dur from slice where category = 'gil_blocked'") == [
        ("Blocked at train.py:3 for prefetch", 40 * 10**6)
    ]
    assert ui.rows("""
        select a.dur / 1000000, b.dur / 1000000
        from flow join slice a on a.id = slice_out join slice b on b.id = slice_in""") == [(11, 8)]


@pytest.mark.parametrize("name", ["v2-pauses.json", "v2-pauses.pftrace"])
def test_a_pause_is_a_slice_of_the_thread_that_waits_and_of_the_one_in_its_way(ui, name):
    assert ui.open(ROOT / "tests/data" / name).import_errors() == {}
    query = "select name, dur / 1000000 from slice where category = '{}' order by ts, dur"
    assert ui.rows(query.format("gil_pause"))[1:] == [
        ("Paused by logger (laggard): train.py:2", 30),
        ("Paused by collector (requester): train.py:3", 10),
        ("Paused by sorter (owner): train.py:4", 20),
    ]
    assert ui.rows(query.format("gil_pausing"))[0] == ("Laggard: train.py:2", 35)


@pytest.mark.parametrize("name", ["v2-gaps.json", "v2-gaps.pftrace"])
def test_a_gap_is_a_slice(ui, name):
    assert ui.open(ROOT / "tests/data" / name).import_errors() == {}
    query = "select name, round(dur / 1e6) from slice where category = 'gil_activity'"
    assert ui.rows(query) == [("not recorded", 90)]


@pytest.mark.parametrize("name", ["v2-loops.json", "v2-loops.pftrace"])
def test_a_freeze_is_a_slice(ui, name):
    assert ui.open(ROOT / "tests/data" / name).import_errors() == {}
    query = "select name, dur / 1000000 from slice where category = 'gil_freeze' order by ts"
    assert ui.rows(query) == [("Loop frozen: train.py:3", 44), ("Loop frozen", 20)]


def test_in_perfettos_format_each_gil_track_is_under_its_thread(traced, ui):
    rows = ui.open(traced / "trace.pftrace").rows("""
        select distinct thread.name, track.name, thread.tid = extract_arg(arg_set_id, 'debug.tid')
        from slice join thread_track track on track.id = track_id join thread using (utid)
        where category = 'gil'""")
    assert ('it\'s "odd"', 'it\'s "odd" GIL', 1) in rows
    assert all(row[1:] == (f"{row[0]} GIL", 1) for row in rows)
    assert traced.report("trace.pftrace") == traced.report("trace.json")


@pytest.mark.parametrize("name", ["trace.json", "trace.pftrace"])
def test_the_documented_queries(traced, ui, name):
    queries = re.findall("```sql\n(.*?)```", (ROOT / "docs/perfetto.md").read_text(), re.S)
    answers = [ui.open(traced / name).rows(queries[0]), *map(ui.rows, queries[1:])]
    assert len(answers) >= 4
    assert all(answers)
    main = next(thread for thread in traced.report()["threads"] if thread["victim"])
    # The query sees start-up too, which the report may have left out.
    waits = [e for e in traced.events() if e["name"] == "GIL wait"]
    in_trace_ms = sum(e["dur"] for e in waits if e["args"]["tid"] == main["tid"]) / 1000
    waited_ms = next(row for row in answers[0] if row[0] == main["tid"])[-1]
    assert waited_ms == pytest.approx(in_trace_ms, abs=0.01)
    assert 0 < main["waited_ms"] <= waited_ms + 0.01


@pytest.mark.parametrize("name", ["t.json", "t.pftrace"])
def test_the_documented_totals_count_folded_slices(box, ui, name):
    box.gilmon("merge", ROOT / "tests/data/v2-folded.json", "-o", name)
    query = re.findall("```sql\n(.*?)```", (ROOT / "docs/perfetto.md").read_text(), re.S)[0]
    assert ui.open(box / name).import_errors() == {}
    assert ui.value("select count(*) from slice where category = 'gil_folded'") > 0
    assert {tid: times for tid, *times in ui.rows(query)} == {
        thread["tid"]: pytest.approx([thread["held_ms"], thread["waited_ms"]], abs=0.001)
        for thread in box.report(name)["threads"]
    }


@pytest.mark.parametrize("name", ["trace.json", "merged.json", "trace.pftrace"])
@pytest.mark.parametrize("text", ["config = {} | \\", 'say("\\"", {\\\\'])
@pytest.mark.thorough(after=2)
def test_a_line_or_a_name_that_ends_in_a_backslash(box, ui, name, text):
    place = made_up.site(7, source=text, function=text)
    made_up.write(box / "trace.json", made_up.stalled_loop(place=place, holder=text, name=text))
    if name != "trace.json":
        box.gilmon("merge", "trace.json", "-o", name)
    assert ui.open(box / name).import_errors() == {}
    assert ui.value("select count(*) from slice where name like 'GIL held: train.py:7%'") == 10
    assert box.report(name)["holders"][0]["thread"] == text


@public_traces.needed
@public_traces.each
@pytest.mark.thorough
def test_a_public_trace_gains_no_import_error(box, ui, public_trace):
    made_up.write(
        box / "gil.json",
        public_traces.recording_for(json.loads(gzip.decompress(public_trace.read_bytes()))),
    )
    box.gilmon("merge", public_trace, "gil.json", "-o", "merged.json")
    before = ui.open(public_trace).import_errors(), dict(ui.rows(COUNTS)) | {"gil": 3}
    assert (ui.open(box / "merged.json").import_errors(), dict(ui.rows(COUNTS))) == before


def serve(box, *arguments):
    made_up.write(box / "trace.json", made_up.stalled_loop())
    box.env |= {"DISPLAY": "", "WAYLAND_DISPLAY": "", "BROWSER": ""}
    process = box.start("-m", "gilmon", "open", "trace.json", "--port", "0", *arguments)
    address = process.stdout.readline().strip()
    return process, address, urlsplit(unquote(address.partition("?url=")[2]))


@pytest.mark.thorough
def test_open_hands_the_trace_to_the_ui(box, browser, site):
    process, address, served = serve(box, "--ui", site)
    # The UI's own policy allows only port 9001, which a test cannot count on being free.
    ui = Perfetto(browser, site, f"http://{served.netloc}", bypass_csp=True)
    ui.page.goto(address)
    assert ui.loaded().value("select count(*) from slice where category = 'gil'") == 30
    box.finish(process)
    ui.close()


def test_open_serves_one_file_to_one_origin(box):
    process, address, served = serve(box)

    def status(path, **headers):
        connection = http.client.HTTPConnection(served.netloc, timeout=30)
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        response.read()
        return response.status, response.getheader("Access-Control-Allow-Origin")

    origin = "https://ui.perfetto.dev"
    assert address.startswith(f"{origin}/#!/?url=http://127.0.0.1:")
    assert status(served.path) == (403, None)
    assert status(served.path, Origin="https://example.org") == (403, None)
    assert status("/trace.json", Origin=origin) == (404, None)
    assert status(served.path, Origin=origin) == (200, origin)
    box.finish(process)
