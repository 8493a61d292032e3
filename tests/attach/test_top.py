"""`gilmon top` in a real terminal, and on a pipe."""

import re
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from support import reports
from support.attaching import BOTH_WAYS, eventually, target
from support.sandbox import PYTHON


class Terminal:
    """tmux, at 80 by 24, with a shell in it."""

    def __init__(self, box):
        self._folder = box.folder
        self.tmux("new-session", "-d", "-x", 80, "-y", 24, "env -u LINES -u COLUMNS sh")

    def tmux(self, *words):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", "tmux.socket", *map(str, words)]
        return subprocess.run(
            command, cwd=self._folder, check=True, capture_output=True, text=True, timeout=30
        ).stdout

    def run(self, *words):
        self.tmux("send-keys", shlex.join([PYTHON, "-m", "gilmon", *map(str, words)]), "Enter")

    def lines(self):
        return self.tmux("capture-pane", "-p").splitlines()

    def showing(self, text):
        return eventually(lambda: text in "\n".join(lines := self.lines()) and lines)


@pytest.fixture
def terminal(box):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    terminal = Terminal(box)
    yield terminal
    terminal.tmux("kill-server")


def first_thread(lines):
    return lines[[line.startswith("Thread") for line in lines].index(True) + 1].split()[0]


@pytest.mark.parametrize("how", BOTH_WAYS)
@pytest.mark.thorough(after=1)
def test_the_screen_and_its_keys(box, terminal, how):
    terminal.run("top", target(box, "steady", *how).pid)
    lines = terminal.showing("Behind")
    screen = "\n".join(lines)
    assert (len(lines), "quit" in lines[-1]) == (24, True)
    assert ("exact" if how else "sampled") in lines[0]
    assert lines[1].startswith("MainThread lost")
    assert re.search(r"worker +target.py:\d+  holding.usleep\(LONG_US\)", screen)
    assert re.search(r"\d\d:\d\d:\d\d +\d+ ms MainThread +worker at target.py:\d+, usleep", screen)

    terminal.tmux("send-keys", "o")
    assert first_thread(terminal.showing("sort (waited)")) == "MainThread"
    terminal.tmux("send-keys", "o")
    assert first_thread(terminal.showing("sort (held)")) == "worker"
    terminal.tmux("send-keys", "p")
    # The keys are drawn last, so the screen is whole once they have changed.
    frozen = terminal.showing("resume")
    assert "paused" in frozen[0]
    time.sleep(2)
    assert terminal.lines() == frozen
    terminal.tmux("send-keys", "p")
    eventually(lambda: terminal.lines()[1:-1] != frozen[1:-1])

    terminal.tmux("send-keys", "s")
    saved = terminal.showing("Saved")[-1].split()[1]
    assert reports.share(box.report(saved)) >= 0.9
    terminal.tmux("resize-window", "-x", 50, "-y", 12)
    eventually(lambda: "gilmon top" in (now := terminal.lines())[0] and "pause" in now[-1])

    terminal.tmux("send-keys", "q")
    terminal.showing("gilmon: wrote")
    terminal.tmux("send-keys", "stty -a | grep -o .icanon | sed s/^/mode/", "Enter")
    terminal.showing("mode icanon")


def test_when_the_process_ends_the_last_screen_stays(box, terminal):
    terminal.run("top", target(box, "steady", "arm").pid)
    terminal.showing("Behind")
    (box / "stop").touch()
    assert "MainThread" in "\n".join(terminal.showing("has ended"))


def test_on_a_pipe_it_prints_plain_text_again_and_again(box):
    top = box.start("-m", "gilmon", "top", target(box, "steady", "arm").pid)
    text = ""
    while text.count("gilmon top") < 2:
        text += (line := top.stdout.readline())
        assert line
    top.send_signal(signal.SIGINT)
    assert box.finish(top).err == ""
    assert "\x1b" not in text
    assert "# CULPRIT" in text


@pytest.mark.parametrize("how", BOTH_WAYS)
@pytest.mark.thorough(after=1)
def test_a_stuck_gil_is_still_shown_when_its_beginning_has_been_forgotten(box, how):
    pid = target(box, "stuck", *how).pid
    hasty = "import gilmon.cli, gilmon.attach.watching as w; w.KEEP_SECONDS = 0.5;"
    top = box.start("-c", f"{hasty} gilmon.cli.main(['top', '{pid}'])")
    time.sleep(5)
    top.send_signal(signal.SIGINT)
    last = box.finish(top).out.rpartition("gilmon top")[2]
    assert re.search(r"MainThread lost (about )?(9\d|100)%", last)
    assert re.search(r"now +[\d.]+ m?s MainThread +worker", last)
