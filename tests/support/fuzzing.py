"""The same examples in every run, unless GILMON_FUZZ_EXAMPLES asks for random ones."""

import os

from hypothesis import HealthCheck, settings

EXAMPLES = int(os.environ.get("GILMON_FUZZ_EXAMPLES", "150"))
fuzzing = settings(
    max_examples=EXAMPLES,
    deadline=None,
    derandomize="GILMON_FUZZ_EXAMPLES" not in os.environ,
    database=None,
    suppress_health_check=list(HealthCheck),
)
