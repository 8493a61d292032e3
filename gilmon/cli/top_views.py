"""The three ways in which `gilmon top` shows a job."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from gilmon.attach.following import SCAN_SECONDS, Follower
from gilmon.attach.reading import read_job
from gilmon.attach.watching import Watch, job_of
from gilmon.cli import keyboard
from gilmon.errors import GilmonError
from gilmon.messages import notify
from gilmon.paths import prepare_output
from gilmon.render import as_json, terminal
from gilmon.render.live import ORDERS, Screen

_REFRESH_SECONDS = 1.0
_SLOWEST_REFRESH_SECONDS = 8.0
# A large job is analysed less often, so that the analysis takes one part in this many of a core.
_PARTS_OF_A_CORE = 25
_MESSAGE_SECONDS = 4


def once(follower: Follower, signals: list[int], is_json: bool) -> None:
    with follower:
        follower.follow(_REFRESH_SECONDS, signals)
    ranks = read_job(follower)
    if is_json:
        sys.stdout.buffer.write(as_json.encode(as_json.report_json(job_of(ranks))))
    else:
        terminal.show(Screen(follower.root.pid, *Watch(follower).digest(ranks)).plain())


def _screens(
    watch: Watch, signals: list[int], is_wanted: Callable[[], bool]
) -> Iterator[Screen | None]:
    """Yields a new screen when one is due and when the job ends, and None in between."""
    follower = watch.follower
    due = time.monotonic() + _REFRESH_SECONDS
    costs = [0.0]
    while not signals and not follower.is_over:
        watch.keep_up()
        screen = None
        if follower.is_over or (time.monotonic() >= due and is_wanted()):
            began = time.thread_time()
            with contextlib.suppress(GilmonError):  # For now there is no process to show.
                screen = Screen(follower.root.pid, *watch.look())
            # The lower of the last two costs is used, because the first analysis has to load its
            # code.
            costs = [costs[-1], time.thread_time() - began]
            delay = _PARTS_OF_A_CORE * min(costs)
            due = time.monotonic() + min(max(delay, _REFRESH_SECONDS), _SLOWEST_REFRESH_SECONDS)
        yield screen


def _say_if_over(follower: Follower) -> None:
    if follower.is_over:
        notify(f"process {follower.root.pid} has ended, or can no longer be recorded.")


def on_a_pipe(follower: Follower, signals: list[int]) -> None:
    with follower:
        for screen in _screens(Watch(follower), signals, lambda: True):
            if screen is not None:
                print(terminal.plain_text(screen.plain()), end="\n\n", flush=True)
            time.sleep(SCAN_SECONDS)
        _say_if_over(follower)


class _Viewer:
    """Acts on the keys that the user presses, and keeps what they have set."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.is_paused = False
        self.has_quit = False
        self.saved: list[str] = []
        self._orders = list(ORDERS)
        self._message = ""
        self._message_until = 0.0

    def press(self, key: str) -> None:
        self._message = ""
        if key in "p ":
            self.is_paused = not self.is_paused
        elif key == "o":
            self._orders.append(self._orders.pop(0))
        elif key == "s":
            self._message = self._save()
            self._message_until = time.monotonic() + _MESSAGE_SECONDS
        elif key == "q":
            self.has_quit = True

    def _save(self) -> str:
        name = f"top-{self._watch.follower.root.pid}-{time.strftime('%Y%m%d-%H%M%S')}.json"
        try:
            name = self._watch.save(prepare_output(name)).name
        except GilmonError as error:
            return str(error)
        self.saved.append(name)
        return f"Saved {name}"

    @property
    def settings(self) -> tuple[str, bool, str]:
        message = self._message if time.monotonic() < self._message_until else ""
        return self._orders[0], self.is_paused, message


def on_a_terminal(follower: Follower, signals: list[int]) -> None:
    console = Console()
    watch = Watch(follower)
    viewer = _Viewer(watch)
    screen = None
    drawn = None
    with follower:
        opening = Text(f"Looking at {follower.describe()}…")
        with (
            keyboard.keys() as read_keys,
            Live(opening, console=console, screen=True, auto_refresh=False) as live,
        ):
            live.refresh()
            for fresh in _screens(watch, signals, lambda: not viewer.is_paused):
                screen = fresh or screen
                if screen and (fresh or drawn != (viewer.settings, console.size)):
                    drawn = viewer.settings, console.size
                    screen.order, screen.is_paused, screen.message = drawn[0]
                    live.update(screen.fitted(console), refresh=True)
                for key in read_keys(SCAN_SECONDS):
                    viewer.press(key)
                if viewer.has_quit:
                    break
        if follower.is_over and screen:
            terminal.show(screen.plain())
        _say_if_over(follower)
    for name in viewer.saved:
        notify(f"wrote {name}; see `gilmon report {name}`.")
