"""The main figures for a recording of each kind. A change to one must be a correction, and then
`python -m files.test_pinned`, run in `tests`, writes them afresh."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from support import made_up
from support.convoy import convoy

import gilmon
from gilmon.activities import Activity

DATA = Path(__file__).parents[1] / "data"
PINNED = Path(__file__).with_name("pinned.json")
KEYS = "verdict", "headline", "wait_percent", "lost_percent", "time", "estimates", "gpu"
ROWS = {
    "holders": ("thread", "cause", "via", "caused_wait_ms", "indirect_wait_ms", "max_hold_ms"),
    "pauses": ("thread", "role", "caused_wait_ms"),
    "loops": ("freezes", "callback_ms", "gil_ms", "gc_ms", "run_queue_ms"),
    "stragglers": ("step", "rank", "late_ms", "cause"),
    "findings": ("kind",),
}


def ranks(folder):
    for rank, stall in enumerate((30, 20)):
        holds, waits = [("logger", 0, stall, made_up.site(7))], [("MainThread", 0, stall)]
        meeting = [("MainThread", stall + 10, 42, Activity.COLLECTIVE)]
        facts = {"rank": rank, "world_size": 2, "backend": "gloo", "recording": str(rank)}
        threads = {"MainThread": 100, "logger": 101}
        process = made_up.process(
            threads, 50, holds, waits, steps=[45], activities=meeting, **facts
        )
        made_up.write(folder / f"trace.rank{rank}.json", process)
    return folder


def stored(name, folder):
    """A spool that is newer than its trace is read instead, and a checkout may make it so."""
    for spool in DATA.glob(f"{name}.spool-*"):
        shutil.copytree(spool, folder / spool.name)
    return shutil.copy(DATA / name, folder)


RECORDINGS = {
    "direct": lambda f: stored("v1.json", f),
    "chain": lambda f: stored("v2-blocks.json", f),
    "folded": lambda f: stored("v2-folded.json", f),
    "pauses": lambda f: stored("v2-pauses.json", f),
    "loops": lambda f: stored("v2-loops.json", f),
    "ranks": ranks,
    "kernels": convoy,
    "sampled": lambda f: made_up.write(f / "t.json", made_up.stalled_loop(is_sampled=True)),
}


def figures(name, folder):
    report = gilmon.load(RECORDINGS[name](folder)).to_dict()
    rows = {key: [[row[c] for c in ROWS[key]] for row in report[key][:3]] for key in ROWS}
    text = json.dumps({key: report[key] for key in KEYS} | rows)
    return json.loads(text, parse_float=lambda number: round(float(number), 2))


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_figures_stay(tmp_path, name):
    assert figures(name, tmp_path) == json.loads(PINNED.read_text())[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent:
        found = {name: figures(name, Path(tempfile.mkdtemp(dir=parent))) for name in RECORDINGS}
    lines = (f"{json.dumps(name)}: {json.dumps(some)}" for name, some in found.items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
