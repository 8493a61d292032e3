import pytest
from support.compiler import build_library
from support.sandbox import Sandbox


def pytest_collection_modifyitems(items):
    """A crash or a hang raises ProgramError or TimeoutExpired, and is never tried again."""
    for item in items:
        if item.get_closest_marker("timing"):
            item.add_marker(pytest.mark.flaky(reruns=2, only_rerun=["^AssertionError"]))


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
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
