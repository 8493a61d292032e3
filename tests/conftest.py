import math
import os
import signal
from collections import Counter

import pytest
from support.compiler import build_library
from support.sandbox import Sandbox


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough")
    parser.addoption(
        "--brief", action="store_true", help="run each test with one set of parameters"
    )


def pytest_configure(config):
    # Under nohup or in the background these are ignored, and the programs that the tests signal
    # would inherit that. They do not inherit a handler.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if config.getoption("--thorough"):
        os.environ["GILMON_TEST_THOROUGH"] = "1"


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    seen, left_out = Counter(), []
    for item in items:
        marker = item.get_closest_marker("thorough")
        most = marker.kwargs.get("after", 0) if marker else math.inf
        seen[item.function] += 1
        if seen[item.function] > min(most, 1 if config.getoption("--brief") else math.inf):
            left_out.append(item)
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)


@pytest.fixture
def box(tmp_path, request):
    # What gilmon may do to a program is tested with its threads as users have them.
    tests_for_harm = request.path.parent.name == "harm" or request.path.name == "test_stress.py"
    sandbox = Sandbox(tmp_path, favours_the_sampler=not tests_for_harm)
    yield sandbox
    sandbox.kill_all()


@pytest.fixture(scope="module")
def module_box(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("module"))
    yield sandbox
    sandbox.kill_all()


@pytest.fixture(scope="session")
def misbehaving(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("native") / "libmisbehaving.so", "misbehaving.cpp")


@pytest.fixture(scope="session")
def shifted_clocks(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("native") / "libclocks.so", "shifted_clocks.cpp")
