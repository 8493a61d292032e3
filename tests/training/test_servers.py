"""A real FastAPI server under a small load: the report names the handler whose fix lowers p99."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import reports
from support.sandbox import PROGRAMS, TIMEOUT, ProgramError

SECONDS = 3


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    try:
        began = time.perf_counter()
        connection.request("GET", path)
        assert connection.getresponse().status == 200
        return time.perf_counter() - began
    finally:
        connection.close()


def serve(box, library, fault):
    """Returns the report, and the p99 of /predict by the client's clock."""
    (box / "port").unlink(missing_ok=True)
    program = PROGRAMS / "loops/server.py"
    server = box.start("-m", "gilmon", "run", "--no-profiler", program, library, fault)
    box.wait_for("port")
    port, deadline = int((box / "port").read_text()), time.monotonic() + TIMEOUT
    while True:
        try:
            get(port, "/predict")
            break
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise ProgramError("the server never listened") from None
            time.sleep(0.05)
    end = time.monotonic() + SECONDS

    def ask(path, pause):
        latencies = []
        while time.monotonic() < end:
            latencies.append(get(port, path))
            time.sleep(pause)
        return latencies

    loads = [
        ("/predict", 0.02),
        ("/embed", 0.05),
        *((p, 0.3) for p in ("/export", "/lookup", "/listing")),
    ]
    with ThreadPoolExecutor(len(loads)) as pool:
        predictions, *_ = list(pool.map(lambda load: ask(*load), loads))
    get(port, "/stop")
    box.finish(server)
    return box.report(), np.percentile(predictions, 99)


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
@pytest.mark.thorough
def test_the_report_names_the_handler_whose_fix_lowers_p99(box, library):
    fixed, fixed_p99 = serve(box, library, "none")
    assert "server.py" not in reports.message(fixed, "loop_blocked")
    for fault, kind in (("export", "gil"), ("lookup", "callback")):
        report, p99 = serve(box, library, fault)
        assert p99 > 2 * fixed_p99
        (loop,) = report["loops"]
        worst = loop["causes"][0]
        (frame,) = (f for f in worst["stack"] if f"# CULPRIT: {fault}" in reports.source(f))
        assert worst["kind"] == kind
        assert report["headline"].startswith("The event loop on MainThread froze")
        assert f"server.py:{frame['line']}" in report["headline"]
        assert report["findings"][0]["kind"] == "loop_blocked"
        assert f"server.py:{frame['line']}" in report["findings"][0]["message"]
        assert not any(t["victim"] for t in report["threads"] if t["name"].startswith("loader"))
        assert not any(holder["thread"].startswith("loader") for holder in report["holders"])


@pytest.mark.thorough
def test_a_large_response_is_not_sent_to_a_thread(box):
    report, _ = serve(box, "asyncio", "listing")
    # On busy cores, the wait for one is rightly a finding too.
    first = next(f["message"] for f in report["findings"] if "waited for a CPU" not in f["message"])
    assert "the handler with the largest responses" in first
    assert "to_thread(" not in reports.message(report, "loop_blocked")
