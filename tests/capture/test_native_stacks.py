"""Native stacks are right, and taking them harms nothing."""

import platform
import shutil
import subprocess

import pytest
from support import reports
from support.compiler import build_library
from support.sandbox import PROGRAMS

only_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the kernel hides a blocked thread's link register"
)


def top_holder(box, library, call, setup=""):
    box.run(f"""
        native = ctypes.PyDLL({str(library)!r})
        {setup}
        with gilmon.trace(profiler=None):
            stall(lambda: native.{call}, 5)  # CULPRIT
    """)
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    return report["holders"][0], report


@only_x86
@pytest.mark.parametrize("flag", ["-fomit-frame-pointer", "-fno-omit-frame-pointer"])
def test_a_blocked_holder_through_a_local_symbol(box, flag):
    library = build_library(box / "libnap.so", "misbehaving.cpp", flag)
    holder, report = top_holder(box, library, "nap(30_000)")
    library.unlink()
    assert (holder["cause"], holder["syscall"]) == ("blocked", "clock_nanosleep")
    assert reports.native_names(holder).endswith("usleep hidden_nap nap")
    assert "nap in libnap.so keeps the GIL" in reports.message(report, "long_hold")
    assert box.report("trace.json", "--victim", "victim") == report


@pytest.mark.per_version
def test_a_holder_on_the_cpu_has_a_short_demangled_name(box, misbehaving):
    holder, _ = top_holder(box, misbehaving, "spin(40_000)")
    assert (holder["cause"], holder["syscall"]) == ("native", None)
    assert reports.native_names(holder).endswith("engine::crunch spin")


@only_x86
def test_a_stripped_function_is_an_offset_and_not_its_neighbour(box, misbehaving):
    subprocess.run(["strip", "-o", box / "libbare.so", misbehaving], check=True)
    holder, _ = top_holder(box, box / "libbare.so", "nap(30_000)")
    assert holder["native"][-1]["function"] == "nap"
    assert holder["native"][-2]["function"].startswith("libbare.so+0x")


@pytest.mark.per_version
@pytest.mark.timing
def test_a_destructor_has_no_call_and_is_found_all_the_same(box):
    box.python(PROGRAMS / "stalls.py", "large_free")
    report = box.report("trace.json", "--victim", "victim")
    (holder,) = filter(reports.is_culprit, report["holders"])
    assert (holder["cause"], holder["syscall"]) == ("dealloc", "munmap")


def test_no_system_call_is_interrupted(box, misbehaving):
    result = box.run(f"""
        native, counts = ctypes.PyDLL({str(misbehaving)!r}), []
        with gilmon.trace(profiler=None):
            stall(lambda: counts.append(native.count_interruptions(200)), 15)
        say(counts)
    """)
    assert result.json == [0] * 15


@pytest.mark.parametrize("when", ["before", "during"])
def test_the_programs_own_handler_is_neither_lost_nor_called(box, misbehaving, when):
    result = box.run(f"""
        native, calls = ctypes.PyDLL({str(misbehaving)!r}), []
        install = lambda: signal.signal(signal.SIGURG, lambda *_: calls.append(1))
        {"install()" if when == "before" else ""}
        with gilmon.trace(profiler=None):
            {"install()" if when == "during" else ""}
            stall(lambda: native.spin(30_000), 4)  # CULPRIT
        spurious = len(calls)
        signal.raise_signal(signal.SIGURG)
        say([spurious, len(calls)])
    """)
    assert result.json == [0, 1]
    report = box.report("trace.json", "--victim", "victim")
    assert reports.share(report) >= 0.9
    assert "SIGURG" in reports.message(report, "degraded")


def test_no_signal_is_left_pending_on_a_thread_that_blocks_it(box, misbehaving):
    result = box.run(f"""
        native, pending = ctypes.PyDLL({str(misbehaving)!r}), []
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        with gilmon.trace(profiler=None):
            stall(lambda: (native.spin(30_000), pending.extend(signal.sigpending())), 4)
        say(pending)
    """)
    assert result.json == []


def test_without_process_vm_readv_it_degrades_and_says_so(box, misbehaving):
    holder, report = top_holder(
        box, misbehaving, "nap(30_000)", "assert native.forbid_process_vm_readv() == 0"
    )
    assert holder["cause"] == "blocked"
    assert "process_vm_readv" in reports.message(report, "degraded")


def test_without_the_syscall_file_it_still_knows_a_blocked_holder(box, misbehaving):
    result = box.run("""
        import tempfile
        folder = tempfile.mkdtemp()
        with gilmon.trace(f"{folder}/warm-up.json"):
            pass  # Imports all that recording needs while it can still be read.
        if os.geteuid() == 0:
            os.chown(folder, 65534, 65534)
            os.setuid(65534)
        assert holding.prctl(4, 0, 0, 0, 0) == 0  # PR_SET_DUMPABLE, as a setuid program has it.
        with gilmon.trace(f"{folder}/trace.json", profiler=None):
            stall(lambda: holding.usleep(30_000), 4)
        say(folder)
    """)
    report = box.report(f"{result.json}/trace.json", "--victim", "victim")
    shutil.rmtree(result.json)
    assert report["holders"][0]["cause"] == "blocked"
    assert "syscall is unreadable" in reports.message(report, "degraded")
