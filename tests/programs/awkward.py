"""Programs that a profiler could harm, without torch: `awkward.py NAME [ARGUMENT...]`."""

import _thread
import contextlib
import ctypes
import enum
import functools
import gc
import inspect
import itertools
import multiprocessing
import os
import pathlib
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref

from staging import LONG_US, busy, holding, say, stall

import gilmon
from gilmon.spool.folder import is_alive


class Alarm:
    """Raises `kind` from a signal handler, written in one of the ways that people write them."""

    def __init__(self, kind):
        self.kind, self.raised = kind, 0

    def method(self, number, frame):
        del number, frame
        self.raised += 1
        raise self.kind("alarm")

    def once(self, *_):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        self.raised += 1
        raise self.kind("alarm")

    def set(self, seconds, style):
        handlers = [self.method, self.once, functools.partial(Alarm.method, self)]
        signal.signal(signal.SIGALRM, handlers[style % len(handlers)])
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def set_in_calls(self, calls, style, counts):
        """Rings after so many of the calls and returns at which `counts()` holds."""

        def count_down(*_):
            nonlocal calls
            if counts() and (calls := calls - 1) < 0:
                signal.pthread_kill(threading.get_ident(), signal.SIGALRM)

        self.set(0, style)
        sys.setprofile(count_down)


def repeat(act, until):
    """In Python 3.13 an exception at a loop's back edge escapes a `try` in the same function."""
    while not until():
        act()


def fork():
    if os.fork() == 0:
        holding._exit(0)


def interrupted_anywhere(action):
    """Alarms at random moments, of the types that gilmon has reason to catch."""
    chance, raised, arrived = random.Random(0), 0, 0
    # Not the calling thread: from Python 3.14, renaming that one itself swallows a TimeoutError.
    thread = threading.Thread(target=threading.Event().wait, daemon=True)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with gilmon.trace(profiler=None, children=False) as t:
        if action == "rename":
            thread.start()
        act = {"step": t.step, "rename": lambda: setattr(thread, "name", "x"), "fork": fork}[action]
        for index in range(300):
            alarm = Alarm(chance.choice([TimeoutError, RuntimeError, ValueError, SystemExit]))
            try:
                alarm.set(chance.uniform(1e-5, 2e-3), index)
                repeat(act, until=lambda alarm=alarm: alarm.raised)
            except alarm.kind:
                arrived += 1
            raised += alarm.raised
    say([raised, arrived])


def interrupted_throughout_a_first_fork(company):
    """One alarm at each call and return of a fork in turn. Says which ones were lost."""
    parent, lost = os.getpid(), []
    if company == "with_a_thread":
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    def counts():
        """Not while Python shows its warning about that thread: there it loses them untraced."""
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
        return os.getpid() == parent and inspect.getfile(warnings.simplefilter) not in files

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with gilmon.trace(profiler=None, children=False):
        for moment in itertools.count():
            alarm = Alarm(TimeoutError)
            # With the filters as they were before any fork.
            with warnings.catch_warnings(), contextlib.suppress(TimeoutError):
                alarm.set_in_calls(moment, moment, counts)
                fork()
                sys.setprofile(None)
                if not alarm.raised:
                    break
                lost.append(moment)
    say({"moments": moment, "lost": lost})


def timed_out_by_another_thread():
    class LateError(Exception):
        pass

    send, arrived = ctypes.pythonapi.PyThreadState_SetAsyncExc, 0
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(LateError)
    sys.setswitchinterval(1e-4)
    with gilmon.trace() as t:
        for _ in range(200):
            go, sent = _thread.allocate_lock(), []
            go.acquire()
            _thread.start_new_thread(
                lambda go, sent: (go.acquire(), sent.append(send(*arguments))), (go, sent)
            )
            try:
                go.release()
                repeat(t.step, until=lambda sent=sent: sent)
                time.sleep(0.001)
            except LateError:
                arrived += 1
    say(arrived)


def children():
    """Of all threads, and of any kind."""
    found = ""
    for path in pathlib.Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += path.read_text()
    return found


def interrupted_while_writing():
    alarm = Alarm(TimeoutError)

    def once_the_writer_runs():
        while not children():
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

    alarm.set(0, 0)
    try:
        with gilmon.trace():
            threading.Thread(target=once_the_writer_runs).start()
    except TimeoutError:
        say(os.listdir())


def interrupted_as_the_writer_starts(calls_later):
    """The alarm comes so many calls and returns after the writer process first exists."""
    try:
        with gilmon.trace():
            Alarm(TimeoutError).set_in_calls(int(calls_later), 0, children)
    except TimeoutError:
        say([os.listdir(), children()])


def green():
    """Greenlets, and threads that have become greenlets, beside each of gilmon's tools."""
    events, ran = [], []
    gilmon.listen(lambda *event: events.append(event))
    with gilmon.trace() as t, gilmon.monitor(threshold=None) as monitor:
        threads = [
            threading.Thread(target=lambda: (time.sleep(0.01), ran.append(1)), name="green")
            for _ in range(3)
        ]
        for thread in threads:
            thread.start()
            thread.name = "greener"
        for thread in threads:
            thread.join()
        monitor.dump("dump.json")
    gilmon.listen(None)
    say([len(ran), bool(events), [thread["name"] for thread in t.report().to_dict()["threads"]]])


def odd_threads():
    class Unspeakable:
        def __str__(self):
            raise ValueError("no name")

    class Worker(threading.Thread):
        def __init__(self, name):
            super().__init__()
            self._name = name

        def run(self):
            ran.append(self)

        def _set_os_name(self):
            """Python 3.14's own hangs on these names, with or without gilmon."""

    class Nameless(Worker):
        name = property(lambda self: 1 / 0)

    ran, names = [], [0, None, pathlib.Path("a"), enum.Enum("Role", "B").B, "\udc80", Unspeakable()]
    with gilmon.trace():
        for thread in [*map(Worker, names), Nameless("")]:
            thread.start()
            thread.join()
    say(len(ran))


def missing_target():
    """As if a later Python had renamed the method."""
    import multiprocessing.process

    del multiprocessing.process.BaseProcess.start
    with gilmon.trace():
        stall(lambda: holding.usleep(30_000))


def faulty_hook():
    from gilmon.record import broadcasts

    with gilmon.trace() as t, broadcasts.stepped.connected(lambda _: {}["a fault of ours"]):
        for _ in range(3):
            t.step()
    say("trained")


def child_without_gilmon():
    """The child unpickles its Process object with a path that hides gilmon."""
    os.mkdir("hiding")
    pathlib.Path("hiding/gilmon.py").touch()
    with gilmon.trace():
        sys.path.insert(0, os.path.abspath("hiding"))
        del sys.modules["__main__"].__file__
        child = multiprocessing.get_context("spawn").Process(target=os.mkdir, args=("ran",))
        child.start()
        child.join()
    say(child.exitcode)


def kept_alive():
    class Batch:
        pass

    def train():
        batch = Batch()
        with gilmon.trace(), gilmon.monitor(threshold=None):
            pass
        return weakref.ref(batch)

    gc.disable()
    say(train()() is not None)


def wrappers():
    """A stand-in can be inspected, pickled and kept in a class, as its function can."""
    before = str(inspect.signature(os.kill)), signal.signal
    with gilmon.trace():
        signal.signal(signal.SIGTERM, print)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

        class Sender:
            kill = os.kill

        Sender().kill(os.getpid(), 0)
        pickle.loads(pickle.dumps([os.kill, signal.signal, before]))[0](os.getpid(), 0)
        say([before[0], str(inspect.signature(os.kill)), os.kill.__name__])


def job(*turns):
    """Each turn starts or stops the trace, makes a file (`+name`), or waits for one."""
    t, by_victim = gilmon.trace(), None
    for turn in turns:
        if turn in ("start", "stop"):
            getattr(t, turn)()
        elif turn.startswith("+"):
            pathlib.Path(turn[1:]).touch()
        else:
            while not os.path.exists(turn):
                time.sleep(0.01)
    with contextlib.suppress(gilmon.GilmonError):
        by_victim = t.report(victim="Main").to_dict()["processes"][0]["pid"]
    say([os.getpid(), t.report().to_dict()["processes"][0]["pid"], by_victim, t.path.name])


def daemon(leaving, ending="return"):
    """Forks twice, as daemons do, and only then stalls."""
    parent = os.getpid()
    for _ in range(2):
        if os.fork():
            if leaving == "return":
                return
            (os._exit if leaving == "_exit" else sys.exit)(0)
    while is_alive(parent):
        time.sleep(0.01)
    time.sleep(0.4)
    stall(lambda: holding.usleep(LONG_US), 3)  # CULPRIT
    if ending == "kill":
        time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGKILL)


def daemon_in_a_block(leaving):
    with gilmon.trace() as t:
        daemon(leaving)
    if leaving != "return":
        say(t.report().to_dict()["verdict"])


def sends_itself_sigterm(how):
    def shut_down(number, _):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number) if how == "raise_signal" else os.kill(os.getpid(), number)
        say("survived")

    signal.signal(signal.SIGTERM, shut_down)
    stall(lambda: holding.usleep(30_000))
    os.kill(os.getpid(), signal.SIGTERM)
    busy(60)


def server():
    import socket

    import uvicorn

    async def application(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.complete"})
        pathlib.Path("serving").touch()
        await receive()
        await send({"type": "lifespan.shutdown.complete"})

    with socket.create_server(("127.0.0.1", 0)) as listening:
        uvicorn.Server(uvicorn.Config(application, log_level="error")).run([listening])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
