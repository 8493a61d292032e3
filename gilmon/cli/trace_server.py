"""Serves one file, on loopback, to the Perfetto UI's origin alone."""

import contextlib
import secrets
import shutil
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import quote, urlsplit

from gilmon.errors import GilmonError


class TraceServer(HTTPServer):
    def __init__(self, trace: Path, ui: str, port: int) -> None:
        parts = urlsplit(ui)
        if parts.scheme not in ("http", "https") or not parts.netloc:
            raise GilmonError(f"{ui} is not the address of a Perfetto UI.")
        super().__init__(("127.0.0.1", port), _Handler)
        self.trace = trace
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self.fetched = False
        # Other users of this machine can connect and claim any origin, but cannot guess this.
        name = "".join(
            c if c.isascii() and (c.isalnum() or c in "._-") else "_" for c in trace.name
        )
        self.route = f"/{secrets.token_urlsafe(16)}/{name}"
        address = quote(f"http://127.0.0.1:{self.server_port}{self.route}", safe=":/")
        self.ui_address = f"{ui.rstrip('/')}/#!/?url={address}"

    def serve_until_fetched(self) -> None:
        while not self.fetched:
            self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: TraceServer
    # Browsers open connections that they never use, and requests are served one at a time.
    timeout = 2

    def _admit(self) -> bool:
        if self.headers.get("Origin") != self.server.origin:
            self.send_error(HTTPStatus.FORBIDDEN)
        elif not secrets.compare_digest(self.path.encode(), self.server.route.encode()):
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            self.send_response(HTTPStatus.OK)
            self.send_header("Access-Control-Allow-Origin", self.server.origin)
            self.send_header("Access-Control-Allow-Private-Network", "true")
            self.send_header("Cache-Control", "no-store")
            return True
        return False

    def do_OPTIONS(self) -> None:
        if self._admit():
            self.send_header("Content-Length", "0")
            self.end_headers()

    def do_GET(self) -> None:
        if self._admit():
            self.send_header("Content-Type", "application/octet-stream")
            self.send_header("Content-Length", str(self.server.trace.stat().st_size))
            self.end_headers()
            self.connection.settimeout(None)  # The UI parses as it reads.
            with contextlib.suppress(ConnectionError), self.server.trace.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)
                self.server.fetched = True

    def log_message(self, format: str, *args: object) -> None:
        pass
