"""The same examples in every run, unless GILMON_FUZZ_EXAMPLES asks for random ones."""

import os

from hypothesis import HealthCheck, settings

USUAL_EXAMPLES = 150 if "GILMON_TEST_THOROUGH" in os.environ else 25
EXAMPLES = int(os.environ.get("GILMON_FUZZ_EXAMPLES", USUAL_EXAMPLES))
fuzzing = settings(
    max_examples=EXAMPLES,
    deadline=None,
    derandomize="GILMON_FUZZ_EXAMPLES" not in os.environ,
    database=None,
    suppress_health_check=list(HealthCheck),
)
