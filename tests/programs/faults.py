"""Programs whose surroundings give way, or that look for signs of us: `faults.py NAME [ARG...]`."""

import _thread
import contextlib
import ctypes
import fcntl
import glob
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

from staging import LONG_US, beside, busy, holding, say, stall

import gilmon
from gilmon.spool.folder import is_alive

getpid = ctypes.CDLL(None).getpid  # Each call releases the GIL.


def long_stall(microseconds=LONG_US):
    stall(lambda: holding.usleep(microseconds))  # CULPRIT


def until(condition):
    while not condition():
        time.sleep(0.01)


def killed():
    gilmon.record.extension.native.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def locks_its_folder():
    fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
    with gilmon.trace():
        long_stall()


def supervises():
    """Says which pids and signals it got while a dump and a trace were written."""
    reaped, signals = [], []
    signal.signal(signal.SIGCHLD, lambda number, _: signals.append(number))
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # It inherits orphans, as a container's init does.

    def reap():
        with contextlib.suppress(ChildProcessError):
            reaped.append(os.wait()[0])

    with beside(reap, pause=0.001), gilmon.trace(), gilmon.monitor(threshold=0.1):
        long_stall()
    say([reaped, signals])


def exits_at_once(how):
    """The statuses of children whose other thread exits with 0 as soon as it gets the GIL."""

    def child():
        sys.setswitchinterval(5)
        leaving = []

        def rival():
            while not leaving:
                time.sleep(0.0001)
            holding._exit(0)

        threading.Thread(target=rival, daemon=True).start()
        time.sleep(0.005)
        leaving.append(True)
        os._exit(3) if how == "position" else os._exit(status=3)

    statuses = []
    with gilmon.trace():
        for _ in range(8):
            if (pid := os.fork()) == 0:
                with contextlib.suppress(TypeError):
                    os._exit("no status")
                child()
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    say(statuses)


def waits_for_signals():
    """It blocks all signals in the middle of a hold that is being sampled."""
    got, everything = [], signal.valid_signals()
    with gilmon.trace(), beside(lambda: time.sleep(0.0005)):
        for _ in range(60):
            sum(range(100_000))
            usual = signal.pthread_sigmask(signal.SIG_BLOCK, everything)
            sum(range(600_000))
            got += signal.sigpending()
            if info := signal.sigtimedwait(everything, 0):
                got.append(info.si_signo)
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
    say(got)


def changes_its_user():
    """glibc makes every thread do this, by the signal that we borrow."""
    with gilmon.trace(), beside(lambda: sum(range(100_000))):
        for _ in range(50):
            os.setgid(os.getgid())
    say("done")


def starts_together(what):
    barrier, started = threading.Barrier(4), []

    def start():
        barrier.wait()
        with contextlib.suppress(gilmon.GilmonError):
            started.append(begin())

    heard = set()
    monitor, listen = gilmon.monitor, gilmon.listen
    begin = monitor if what == "monitor" else lambda: listen(lambda *_: heard.add(os.getpid()))
    threads = [threading.Thread(target=start) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    until(lambda: what == "monitor" or heard)
    say(len(started))


def interrupted_throughout_a_stop():
    """One Ctrl-C at each call and return of a monitor's stop(). Says what was left behind."""
    before = threading.Thread.name, len(os.listdir("/proc/self/task"))
    for moment in range(12):
        monitor, calls = gilmon.monitor(), [moment]

        def count_down(*_, calls=calls):
            calls[0] -= 1
            if calls[0] < 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(count_down)
            monitor.stop()
            sys.setprofile(None)
        monitor.stop()
        gilmon.monitor().stop()
    until(lambda: len(os.listdir("/proc/self/task")) <= before[1])
    say([threading.Thread.name is before[0], os.listdir()])


def timed_out_in_a_fork():
    """Says in which threads the timeouts arrived that were sent to one inside our fork handlers."""

    class LateError(Exception):
        pass

    send, arrived = ctypes.pythonapi.PyThreadState_SetAsyncExc, []

    def forker(handler):
        def on_entry(frame, event, _):
            if event == "call" and frame.f_code.co_name == handler:
                sys.setprofile(None)
                # The exception is due as soon as this call returns, so this frame raises it.
                send(ctypes.c_ulong(_thread.get_ident()), ctypes.py_object(LateError))

        try:
            sys.setprofile(on_entry)
            if os.fork() == 0:
                holding._exit(0)
            busy(1)
        except LateError:
            arrived.append(threading.current_thread().name)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with gilmon.trace(children=False):
        os.register_at_fork(after_in_parent=lambda: sum(range(10)))  # As logging does.
        for handler in ("_add_warning_filter", "_before", "_in_parent"):
            thread = threading.Thread(target=forker, args=(handler,), name=handler)
            thread.start()
            thread.join()
    say(arrived)


def listener_starts_a_process():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    masks, command = [], ["grep", "SigBlk", "/proc/self/status"]
    gilmon.listen(lambda *_: len(masks) >= 20 or masks.append(subprocess.check_output(command)))
    while len(masks) < 20:
        usual = subprocess.check_output(command)  # This blocks all signals for a moment.
    gilmon.listen(None)
    say([sorted({mask.decode() for mask in masks}), [usual.decode()]])


def attempt(ending, path="trace.json"):
    """A run that stalls and then ends in this way."""
    with gilmon.trace(path):
        if ending.endswith("with a fork"):
            ending, (reader, writer) = ending.split()[0], os.pipe()
            if os.fork() == 0:  # It leaves last, and so has the trace written.
                os.close(writer)
                os.read(reader, 1)
                os._exit(0)
        long_stall()
        if ending == "kill":
            killed()
        elif ending == "status":
            sys.exit(3)
        elif ending == "ctrl-c":
            raise KeyboardInterrupt
        elif ending == "error":
            raise ValueError
        elif ending == "pre-empted":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            signal.raise_signal(signal.SIGTERM)


def elastic():
    """Under torchrun. In the first attempt rank 1 stalls and fails, and rank 0 ends well."""
    rank, is_first = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    with gilmon.trace("out/trace.json", profiler=None):
        if is_first and rank == 1:
            until(lambda: os.path.exists("out/trace.rank0.json"))
            long_stall()
            raise ValueError


def _change_folder(how):
    if how == "renamed":
        os.rename("out", "final")
    elif how == "archived":
        os.rename("out", "old")
        os.mkdir("out")
    elif how == "emptied":
        for name in glob.glob("out/*"):
            shutil.rmtree(name)
    else:
        shutil.rmtree("out")
        if how == "remade":
            os.mkdir("out")


def _worker(go, done):
    long_stall()
    done.release()
    go.wait()
    long_stall()


def changes_its_folder(how, ending):
    """It and a worker each stall before and after. A second worker starts afterwards."""
    context = multiprocessing.get_context("fork")
    go, done = context.Event(), context.Semaphore(0)
    with gilmon.trace("out/trace.json") as t:
        workers = [context.Process(target=_worker, args=(go, done)) for _ in range(2)]
        workers[0].start()
        long_stall()
        done.acquire()
        _change_folder(how)
        workers[1].start()
        go.set()
        long_stall()
        for worker in workers:
            worker.join()
        if ending == "kill":
            killed()
    say(os.path.relpath(t.path))


def daemon_changes_its_folder(how):
    parent = os.getpid()
    if os.fork():
        return
    until(lambda: not is_alive(parent))
    _change_folder(how)
    long_stall()
    os._exit(0)


def killed_just_after_a_deletion():
    with gilmon.trace("out/trace.json"):
        _change_folder("emptied")
        long_stall()
        killed()


def renames_its_folder_under_a_new_child():
    with gilmon.trace("out/trace.json"):
        child = multiprocessing.get_context("spawn").Process(target=long_stall)
        child.start()
        _change_folder("renamed")
        child.join()


def child_meets_a_full_disk():
    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
        long_stall()

    with gilmon.trace():
        worker = multiprocessing.get_context("fork").Process(target=child)
        worker.start()
        worker.join()


def loses_a_finished_worker():
    with gilmon.trace("out/trace.json"):
        worker = multiprocessing.get_context("fork").Process(target=int)
        worker.start()
        worker.join()
        _change_folder("remade")


def loses_its_descriptors_and_its_folder():
    with gilmon.trace("out/trace.json"):
        long_stall()
        os.closerange(3, 100)
        _change_folder("remade")


def loses_its_working_folder(home):
    os.mkdir("work")
    os.chdir("work")
    with gilmon.trace(f"{home}/outer.json") as t:
        long_stall()
        shutil.rmtree(f"{home}/work")
    try:
        gilmon.trace().start()
    except gilmon.GilmonError as error:
        say([t.report().to_dict()["verdict"], str(error)])


@contextlib.contextmanager
def _limited(kind, most):
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, usual[1]))
    yield
    resource.setrlimit(kind, usual)


FAULTS = {
    "full disk": lambda: _limited(resource.RLIMIT_FSIZE, 1),
    "no descriptors": lambda: _limited(resource.RLIMIT_NOFILE, 3),
    "deleted folder": lambda: contextlib.nullcontext(shutil.rmtree("gilmon-dumps")),
}


def churn(releases):
    for _ in range(releases):
        getpid()


def monitor_meets(fault, when):
    """The stall comes during the fault, or after it. The rolling recording rotates meanwhile."""
    with gilmon.monitor(threshold=0.3, max_bytes=1 << 20) as monitor:
        with FAULTS[fault]():
            if when == "after":
                churn(300_000)
            else:
                long_stall(400_000)
            monitor.stats()
            time.sleep(0.3)
        if when == "after":
            long_stall(400_000)
        until(lambda: glob.glob("gilmon-dumps/stall-*.gz"))


def monitor_owes_a_dump(ending):
    """The stall has rolled out of the recording by the time that the fault is over."""
    monitor = gilmon.monitor(threshold=0.3, max_bytes=1 << 20)
    monitor.dump("first.json")  # This loads all the code, which the fault would prevent.
    with FAULTS["no descriptors"]():
        long_stall(400_000)
        until(lambda: os.path.exists(monitor._spooling.folder.path / "pinned.gil"))
        if ending == "stop":
            monitor.stop()
            return
    churn(400_000)
    until(lambda: glob.glob("gilmon-dumps/stall-*.gz"))


def restarts_by_exec(times):
    gilmon.monitor(max_dumps=1)
    if int(times):
        os.execv(sys.executable, [sys.executable, *sys.argv[:2], str(int(times) - 1)])


def trace_meets_a_full_disk(releases):
    """The only stall comes while the disk is full, after so many releases of the GIL."""
    with gilmon.trace() as t:
        for _ in range(3):
            t.step()
        with FAULTS["full disk"]():
            churn(int(releases))
            gilmon.record.extension.native.flush()
            long_stall()
            t.step()
            gilmon.record.extension.native.flush()
        gilmon.record.extension.native.flush()
        for _ in range(3):
            time.sleep(0.01)
            t.step()


def dump_without_a_writer():
    with gilmon.monitor(threshold=None) as monitor:
        long_stall()
        sys.executable = "/nowhere/python"
        try:
            monitor.dump("last.json")
        except gilmon.GilmonError as error:
            say(str(error))


def killed_monitor(seconds):
    gilmon.monitor(max_dumps=2)
    time.sleep(float(seconds))
    killed()


def on_a_new_clock(library):
    ctypes.CDLL(library).restart_monotonic_clock()
    with gilmon.trace():
        _thread.start_new_thread(holding.usleep, (LONG_US,))
        # A timed wait would go by the kernel's own clock, so the holder is simply waited out.
        for _ in range(20):
            ctypes.CDLL(None).usleep(1000)


def throttled(group):
    with open(f"{group}/cgroup.procs", "w") as members:
        members.write(str(os.getpid()))
    with gilmon.trace():
        busy(1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
