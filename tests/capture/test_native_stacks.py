"""Native stacks are right, and taking them harms nothing."""

import platform
import shutil
import subprocess

import pytest
from programs.staging import LONG_US
from support import reports
from support.compiler import build_library
from support.sandbox import PROGRAMS

only_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the kernel hides a blocked thread's link register"
)


def top_holder(box, library, *arguments):
    box.python(PROGRAMS / "native_stacks/native_call.py", library, *arguments)
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    return report["holders"][0], report


@only_x86
@pytest.mark.parametrize("flag", ["-fomit-frame-pointer", "-fno-omit-frame-pointer"])
@pytest.mark.sanitized
def test_a_blocked_holder_through_a_local_symbol(box, flag):
    library = build_library(box / "libnap.so", "misbehaving.cpp", flag)
    holder, report = top_holder(box, library, "nap", LONG_US)
    library.unlink()
    assert (holder["cause"], holder["syscall"]) == ("blocked", "clock_nanosleep")
    assert reports.native_names(holder).endswith("usleep hidden_nap nap")
    assert "nap in libnap.so keeps the GIL" in reports.message(report, "long_hold")
    assert box.report("trace.json", "--victim", "victim") == report


@pytest.mark.per_version
def test_a_holder_on_the_cpu_has_a_short_demangled_name(box, misbehaving):
    holder, _ = top_holder(box, misbehaving, "spin", LONG_US)
    assert (holder["cause"], holder["syscall"]) == ("native", None)
    assert reports.native_names(holder).endswith("engine::crunch spin")


@only_x86
def test_a_holder_that_is_caught_between_two_functions_keeps_its_callers(box, misbehaving):
    top_holder(box, misbehaving, "call_through_plt", 30)
    (stored,) = (e["args"] for e in box.events() if e["name"] == "gilmon_process")
    stacks = [[stored["native_frames"][i] for i in s.get("native", [])] for s in stored["sites"]]
    own = [stack for stack in stacks if stack and stack[0]["library"] == misbehaving.name]
    assert {stack[-1]["function"] for stack in own} == {"call_through_plt"}


@only_x86
def test_a_stripped_function_is_an_offset_and_not_its_neighbour(box, misbehaving):
    subprocess.run(["strip", "-o", box / "libbare.so", misbehaving], check=True)
    holder, _ = top_holder(box, box / "libbare.so", "nap", LONG_US)
    assert holder["native"][-1]["function"] == "nap"
    assert holder["native"][-2]["function"].startswith("libbare.so+0x")


@pytest.mark.per_version
def test_a_destructor_has_no_call_and_is_found_all_the_same(box):
    box.python(PROGRAMS / "stalls.py", "large_free")
    report = box.report("trace.json", "--victim", "victim")
    (holder,) = filter(reports.is_culprit, report["holders"])
    assert (holder["cause"], holder["syscall"]) == ("dealloc", "munmap")


def test_no_system_call_is_interrupted(box, misbehaving):
    result = box.python(PROGRAMS / "native_stacks/interruptions.py", misbehaving)
    assert result.json == [0] * 15


@pytest.mark.parametrize("when", ["before", "during"])
def test_the_programs_own_handler_is_neither_lost_nor_called(box, misbehaving, when):
    result = box.python(PROGRAMS / "native_stacks/own_handler.py", misbehaving, when)
    assert result.json == [0, 1]
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert reports.native_names(report["holders"][0]).endswith("engine::crunch spin")


def test_no_signal_is_left_pending_on_a_thread_that_blocks_them_all(box, misbehaving):
    result = box.python(PROGRAMS / "native_stacks/blocked_signal.py", misbehaving)
    assert result.json == []


def test_without_process_vm_readv_it_degrades_and_says_so(box, misbehaving):
    holder, report = top_holder(box, misbehaving, "nap", LONG_US, "without process_vm_readv")
    assert holder["cause"] == "blocked"
    assert "process_vm_readv" in reports.message(report, "degraded")


def test_without_the_syscall_file_it_still_knows_a_blocked_holder(box, misbehaving):
    result = box.python(PROGRAMS / "native_stacks/no_syscall_file.py")
    report = box.report(f"{result.json}/trace.json", "--victim", "victim")
    shutil.rmtree(result.json)
    assert report["holders"][0]["cause"] == "blocked"
    assert "syscall is unreadable" in reports.message(report, "degraded")
