"""The rings and hooks under ThreadSanitizer and AddressSanitizer."""

import platform

import pytest
from support.compiler import NATIVE, build, build_library
from support.sandbox import ROOT

SOURCES = [
    ROOT / "csrc" / f"{name}.cpp"
    for name in (
        "os/clock",
        "os/procfs",
        "hooks/block_log",
        "hooks/event_log",
        "hooks/gil_hooks",
        "hooks/got",
        "hooks/lock_hooks",
        "hooks/pause_log",
    )
]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("sanitizer", "linking"),
    [("thread", "-Wl,-z,lazy"), ("address,undefined", "-Wl,-z,now,-z,relro")],
)
def test_hooks_and_rings(box, sanitizer, linking):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O1"]
    toy = build_library(box / "libtoy.so", "toy_gil.cpp", *flags, linking)
    check = build(
        box / "check", *flags, "-I", ROOT / "csrc", NATIVE / "hooks_check.cpp", *SOURCES, toy
    )
    # Older sanitizer runtimes cannot cope with a recent kernel's address randomisation.
    result = box.finish(box.start(check, command=("setarch", platform.machine(), "-R")))
    assert (result.out, result.err) == ("all hold\n", "")


@pytest.mark.thorough
def test_a_non_pie_executable_whose_own_plt_entry_is_the_functions_address(box):
    sources = [NATIVE / "hooks_check.cpp", NATIVE / "toy_gil.cpp", *SOURCES]
    check = build(box / "check", "-fno-pie", "-no-pie", "-I", ROOT / "csrc", *sources)
    assert box.finish(box.start(command=(check,))).out == "all hold\n"
