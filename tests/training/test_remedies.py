"""The advice for each library, held against that library."""

import inspect
import pkgutil
import site
from pathlib import Path

import pytest

from gilmon.analysis.findings import advice
from gilmon.analysis.findings.libraries import REMEDIES, remedy_for
from gilmon.sites import Frame


@pytest.mark.parametrize("remedy", REMEDIES, ids=lambda remedy: remedy.path)
def test_a_remedy_names_a_file_and_settings_that_exist(remedy):
    path = Path(site.getsitepackages()[0], remedy.path)
    assert path.exists()
    assert remedy_for([Frame(f"{path}/inner.py", 1, "work")]) == remedy.advice
    for owner, argument in (setting.split(":") for setting in remedy.settings):
        assert argument in inspect.signature(pkgutil.resolve_name(owner)).parameters
        assert argument in remedy.advice


def findings(box, setup, work):
    box.run(
        f"import gc, gilmon, json\nfrom staging import stall\n{setup}\n"
        f"with gilmon.trace(profiler=None) as t:\n"
        f"    for _ in range(3): stall(lambda: {work}); t.step()"
    )
    return " ".join(finding["message"] for finding in box.report()["findings"])


def test_a_program_that_has_frozen_its_heap_is_not_told_to(box):
    said = findings(box, "gc.freeze(); heap = [[n] for n in range(1_000_000)]", "gc.collect()")
    assert "Call it less often." in said
    assert "gc.freeze" not in said


def test_a_parsers_result_would_be_unpickled(box):
    said = findings(
        box, "text = json.dumps([str(n) for n in range(1_000_000)])", "json.loads(text)"
    )
    assert advice.ON_A_LARGE_RESULT in said


def test_a_pools_own_unpickling_is_not_sent_to_a_pool(box):
    box.write(
        "import concurrent.futures, gilmon, time\n"
        "def make(): return [str(n) for n in range(500_000)]\n"
        "with concurrent.futures.ProcessPoolExecutor(1) as pool:\n"
        "    pool.submit(int).result()\n"
        "    with gilmon.trace(profiler=None) as t:\n"
        "        for job in [pool.submit(make) for _ in range(8)]:\n"
        "            while not job.done(): time.sleep(0.001)\n"
        "            t.step()"
    )
    box.python("program.py")
    assert any("Have them return less" in f["message"] for f in box.report()["findings"])
