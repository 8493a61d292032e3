"""The step that a report promises, against the program's own clock with the fix applied."""

import pytest
from support.sandbox import PROGRAMS

# The fix removes holds of this length from each step. A third of it is far beyond any noise.
HELD_MS = 150


@pytest.mark.thorough(after=3)
@pytest.mark.parametrize("case", ["two_jobs", "chain", "behind_storage", "direct", "task"])
def test_the_promised_step_is_the_real_one(box, case):
    box.python(PROGRAMS / "fixes.py", case)
    estimates = box.report()["estimates"]
    real = box.python(PROGRAMS / "fixes.py", case, "fixed").json
    for key in ("step_without_top_holder_ms", "step_without_top_holder_at_best_ms"):
        assert estimates[key] == pytest.approx(real, abs=HELD_MS / 3)
