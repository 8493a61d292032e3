"""Show a trace in the Perfetto UI."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from gilmon.cli.options import PATH_HELP, at_least
from gilmon.errors import GilmonError, reason_of
from gilmon.messages import notify

_UI = "https://ui.perfetto.dev"
# This is the only local port that the public UI's content security policy lets it fetch from.
_PORT = 9001


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    parser.add_argument(
        "--ui", default=_UI, metavar="URL", help=f"a Perfetto UI of your own (default: {_UI})"
    )
    parser.add_argument(
        "--port", type=at_least(int, 0, 65535), default=_PORT, help=f"default: {_PORT}"
    )


def main(arguments: argparse.Namespace) -> int:
    import tempfile
    import threading
    import webbrowser

    from gilmon.cli.trace_server import TraceServer

    with tempfile.TemporaryDirectory(prefix="gilmon-") as scratch:
        trace = _as_one_file(arguments.path, Path(scratch))
        try:
            server = TraceServer(trace, arguments.ui, arguments.port)
        except OSError as error:
            raise GilmonError(
                f"cannot listen on 127.0.0.1:{arguments.port}: {reason_of(error)}."
            ) from error
        with server, contextlib.suppress(KeyboardInterrupt):
            print(server.ui_address, flush=True)
            # Without a display, Python would start a text browser in this terminal.
            if sys.platform != "linux" or any(
                map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
            ):
                threading.Thread(
                    target=webbrowser.open, args=(server.ui_address,), daemon=True
                ).start()
            port = server.server_port
            notify(
                "open that address in a browser; from another machine, forward the port first with "
                f"`ssh -L {port}:127.0.0.1:{port}`. This ends once the trace is "
                "loaded, or on Ctrl-C."
            )
            server.serve_until_fetched()
    return 0


def _as_one_file(path: str, scratch: Path) -> Path:
    from gilmon.merging import merge
    from gilmon.traces.contents import open_events, reading
    from gilmon.traces.sources import find_sources

    sources = find_sources([path])
    if len(sources) == 1 and isinstance(trace := sources[0].location, Path):
        with reading(trace):
            next(open_events(trace).batches(), None)  # This refuses a file that is no trace.
        return trace
    merge([path], scratch / "merged.json")
    return scratch / "merged.json"
