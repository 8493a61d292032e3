"""Each piece of advice is given for its case, and following it helps."""

import pytest
from support import reports
from support.sandbox import PROGRAMS


@pytest.mark.thorough(after=4)
@pytest.mark.parametrize(
    ("case", "kind", "advice"),
    [
        ("blocking_call", "long_hold", "use `CDLL`"),
        ("regex", "long_hold", "another process"),
        ("json_parse", "long_hold", "split it"),
        ("convoy_of_long_turns", "convoy", "setswitchinterval"),
        ("convoy_in_a_process", "convoy", "another process"),
        ("collection", "gc", "gc.freeze()"),
        ("growing_heap", "gc", "gc.set_threshold(700, 10, 1000)"),
        ("new_workers", "long_hold", "persistent_workers=True"),
        ("shared_descriptors", "descriptor_table", "F_DUPFD"),
        ("large_free", "large_free", "reuse it"),
    ],
)
def test_the_advice_shortens_the_stalls(box, case, kind, advice):
    def stalls(*options):
        box.python(PROGRAMS / "stalls.py", case, *options)
        report = box.report("trace.json", "--victim", "victim")
        tid = reports.thread(report, "victim")["tid"]
        waits = [
            e["dur"]
            for e in reports.gil_slices(box.events(), "GIL wait")
            if e["args"]["tid"] == tid
        ]
        # The host can stop a holder for any length of time, now and then.
        waits = sorted(waits)[:-2]
        # How long the wait is that a moment of waiting typically belongs to.
        return report, sum(wait**2 for wait in waits) / max(sum(waits), 1)

    report, before = stalls()
    assert advice in reports.message(report, kind)
    assert stalls("fixed")[1] < before / 2
