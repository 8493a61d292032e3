"""The socket of an armed process: who may ask, and what no visitor can do to the program."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support import reports
from support.attaching import (
    TARGET,
    address_of,
    attach,
    eventually,
    look,
    needs_root,
    record_to_the_end,
    target,
)
from support.sandbox import PYTHON


def connected(address):
    visitor = socket.socket(socket.AF_UNIX)
    visitor.settimeout(30)
    visitor.connect(address)
    return visitor


def all_of(visitor):
    data = b""
    with contextlib.suppress(ConnectionError):
        while more := visitor.recv(1 << 16):
            data += more
    return data


def size_of(box, program):
    (box / "ask").touch()
    return json.loads(program.stdout.readline())


def test_arming_twice_records_nothing_and_leaves_nothing(box):
    result = box.run(
        "import gilmon, sys, threading\n"
        "gilmon.arm(); gilmon.arm()\n"
        "print(threading.active_count(), 'numpy' in sys.modules, 'torch' in sys.modules)"
    )
    assert (result.out, result.err, box.files()) == ("1 False False\n", "", [])


def test_a_trace_and_a_monitor_come_and_go_beside_it(box):
    program = box.start(
        box.write(
            "import gilmon, staging, time\n"
            "with gilmon.monitor(threshold=None): gilmon.arm()\n"
            "hold = lambda: staging.holding.usleep(staging.LONG_US)  # CULPRIT\n"
            "with gilmon.trace(profiler=None): staging.stall(hold)\n"
            "open('ready', 'w').close(); staging.stall(hold, 1000)"
        )
    )
    box.wait_for("ready")
    seen = look(box, program.pid)
    assert min(reports.share(box.report()), reports.share(seen)) >= 0.9
    assert not seen["sampled"]


def test_run_armed_passes_on_the_status_and_writes_no_trace(box):
    program = box.start("-m", "gilmon", "run", "--armed", TARGET, "steady")
    box.wait_for("ready")
    report = look(box, program.pid)
    assert (report["sampled"], reports.share(report) >= 0.9) == (False, True)
    (box / "stop").touch()
    assert box.finish(program).err == ""
    assert box.files() == ["ready", "stop"]
    box.gilmon("run", "--armed", box.write("raise SystemExit(7)"), status=7)
    assert "KeyError" in box.gilmon("run", "--armed", box.write("{}[1]"), status=1).err
    assert "--armed" in box.refusal("run", "--armed", "-o", "t.json", "program.py")


@pytest.mark.thorough(after=1)
@pytest.mark.per_version
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_are_armed_too(box, method):
    program = box.start("-W", "error", TARGET, "family", method, "arm")
    box.wait_for("ready")
    recorder = attach(box, program.pid)
    (box / "go").touch()
    result = box.finish(program)
    assert (result.json, result.err) == (0, "")
    box.finish(recorder)
    report = box.report("trace.json", "--workers")
    assert [(p["name"], p["sampled"]) for p in report["processes"]] == [
        ("target.py", False),
        ("kid", False),
    ]
    assert (report["holders"][0]["worker"], reports.share(report) >= 0.9) == ("kid", True)


def test_a_program_that_closes_every_descriptor_keeps_its_files_and_stays_armed(box):
    program = target(box, "daemon", "arm")

    def listens_anew():
        """The closed socket stays listed for as long as gilmon's thread is polling it."""
        sockets = Path("/proc/net/unix").read_text()
        owned = {link.resolve().name for link in Path(f"/proc/{program.pid}/fd").iterdir()}
        inodes = re.findall(rf"(\d+) @gilmon/{program.pid}/", sockets)
        return any(f"socket:[{inode}]" in owned for inode in inodes)

    eventually(listens_anew)
    assert not look(box, program.pid)["sampled"]
    (box / "stop").touch()
    box.finish(program)
    assert {path.read_text() for path in box.folder.glob("own*")} == {"mine"}


def test_rubbish_and_silence_get_nothing_and_do_no_harm(box):
    program = target(box, "counting", "arm")
    before, address = size_of(box, program), address_of(program.pid)
    for words in (
        b"stop\n",
        b"record /tmp/x\n",
        b"\0" * 9999,
        random.Random(0).randbytes(999),
        b"",
    ):
        with connected(address) as visitor:
            visitor.sendall(words)
            assert all_of(visitor) == b""
    with connected(address) as visitor:  # A descriptor that is thrust on it is not kept.
        socket.send_fds(visitor, [b"what\n"], [0])
        assert all_of(visitor) == b""
    with connected(address) as visitor:
        visitor.sendall(b"record\n")
        assert visitor.recv(6) == b"GILMON"
        visitor.sendall(b"import os\n")
        all_of(visitor)
    assert size_of(box, program)[1:] == before[1:]
    assert not look(box, program.pid)["sampled"]
    (box / "stop").touch()
    assert box.finish(program).err == ""


def test_a_visitor_that_is_killed_ends_its_recording(box):
    program = target(box, "counting", "arm")
    before = size_of(box, program)
    recorder = attach(box, program.pid)
    assert size_of(box, program)[2] > before[2]
    recorder.send_signal(signal.SIGKILL)
    eventually(lambda: size_of(box, program)[1:] == before[1:])


def test_a_visitor_that_does_not_read_holds_up_neither_the_program_nor_others(box):
    program = box.start(
        box.write(
            "import gilmon, os\n"
            "gilmon.arm(); out = os.open(os.devnull, os.O_WRONLY); open('ready', 'w').close()\n"
            "while not os.path.exists('stop'):\n"
            "    for _ in range(10_000): os.write(out, b'x')"
        )
    )
    box.wait_for("ready")
    with connected(address_of(program.pid)) as deaf:
        deaf.sendall(b"record\n")
        time.sleep(1)
        assert reports.thread(look(box, program.pid), "MainThread")["acquisitions"] > 10_000
        (box / "stop").touch()
        assert box.finish(program).err == ""


@pytest.mark.lengthy
def test_a_thousand_visits_leave_no_growth(box):
    program = target(box, "counting", "arm")
    address = address_of(program.pid)

    def visit(count):
        for index in range(count):
            with connected(address) as visitor:
                visitor.sendall(b"record\n")
                assert visitor.recv(6) == b"GILMON"
                if index % 2:  # The others just hang up.
                    visitor.sendall(b"stop\n")
                    assert b'"note":"stop"' in all_of(visitor)
        return size_of(box, program)

    (before_kib, *before), (after_kib, *after) = visit(100), visit(1000)
    assert after == before
    assert after_kib - before_kib < 300


@needs_root
def test_another_user_gets_nothing(box):
    address = address_of(target(box, "steady", "arm").pid)
    ask = (
        "import os, socket; os.setuid(65534); s = socket.socket(socket.AF_UNIX)\n"
        f"s.connect({address!r})\n"
        "try: s.sendall(b'record\\n'); print(s.recv(6))\n"
        "except ConnectionError: print(b'')"
    )
    assert box.python("-c", ask).out == "b''\n"


@needs_root
def test_after_giving_up_root_it_answers_its_new_user(box):
    pid = target(box, "steady", "arm", "as-nobody").pid
    ask = (
        "import os, pathlib; from gilmon.attach.following import Follower; os.setuid(65533)\n"
        f"with Follower({pid}, pathlib.Path(), []) as follower: print(follower.describe())"
    )
    assert "(exactly)" in box.python("-c", ask).out


def test_a_slow_exit_is_an_ordinary_end(box):
    report, _ = record_to_the_end(box, "slow_exit", "arm")
    assert "incomplete" not in reports.kinds(report)


def test_steps_from_before_a_trace_are_no_hang(box):
    result = box.run(
        "import gilmon, time\n"
        "gilmon.arm()\n"
        "with gilmon.trace(profiler=None) as t: t.step()\n"
        "with gilmon.trace(profiler=None, hang_after=0.2): time.sleep(0.6)"
    )
    assert result.err == ""


def test_a_visit_adds_nothing_to_a_monitors_dump(box):
    program = box.start(
        box.write(
            "import gilmon, signal\n"
            "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
            "with gilmon.monitor() as monitor:\n"
            "    open('ready', 'w').close(); signal.sigwait([signal.SIGUSR1])\n"
            "    monitor.dump('trace.json')"
        )
    )
    box.wait_for("ready")
    assert "standstill" in reports.kinds(look(box, program.pid))
    program.send_signal(signal.SIGUSR1)
    box.finish(program)
    assert "standstill" not in reports.kinds(box.report())


def test_a_forked_daemon_gets_the_descriptors_that_it_counts_on(box):
    result = box.run(
        "import gilmon, os\n"
        "gilmon.arm()\n"
        "for _ in range(300):\n"
        "    if os.fork() == 0:\n"
        "        os.closerange(0, 64)\n"
        "        os._exit([os.open(os.devnull, os.O_RDWR) for _ in range(60)] != [*range(60)])\n"
        "    print(os.wait()[1], flush=True)"
    )
    assert set(result.out.split()) == {"0"}


def test_someone_who_poses_as_the_process_is_not_believed(box):
    program = target(box, "steady", "arm")
    with contextlib.ExitStack() as stack:
        for index in range(4):
            impostor = stack.enter_context(socket.socket(socket.AF_UNIX))
            impostor.bind(f"\0gilmon/{program.pid}/{index}")
            impostor.listen()
        report = look(box, program.pid)
    assert (report["sampled"], reports.share(report) >= 0.9) == (False, True)


@pytest.mark.parametrize("how", [("arm",), ("monitor",), ()])
def test_it_needs_no_right_to_read_the_process(box, how):
    pid = target(box, "steady", "undumpable", *how).pid
    no_right = ("setpriv", "--bounding-set=-sys_ptrace") if os.geteuid() == 0 else ()
    if subprocess.run([*no_right, "true"], check=False).returncode:
        pytest.skip("cannot give up the right to trace")
    asking = box.start("-m", "gilmon", "top", pid, "--json", command=(*no_right, PYTHON))
    result = box.finish(asking, status=0 if how else 2)
    if how:
        assert reports.share(json.loads(result.out)) >= 0.9
    else:
        (sentence,) = result.err.splitlines()
        assert "no permission" in sentence
        assert "gilmon.arm()" in sentence
