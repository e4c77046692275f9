"""Serve profile pages by name, from memory or from the stored ones. A URL never names a file."""

import argparse
import html
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from localneuron.analysis.profile import page
from localneuron.cli.command import LOOPBACK, listening
from localneuron.device import instance, state
from localneuron.errors import InputError
from localneuron.files import atomic_write, make_folder

BUCKET = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
_ROUTE = re.compile(f"/profile(?:_cc)?/({BUCKET})/?")
_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


def profiles_folder(data_path: str | None) -> Path:
    """The folder of the stored profiles: under `--data-path`, or else in the state folder."""
    if data_path:
        return make_folder(Path(data_path, "profiles"))
    folder = os.path.join(instance.home_folder(), "profiles")
    os.close(state.open_file(folder, ".owned"))  # It makes the folder, and checks whose it is.
    return Path(folder)


def store(folder: Path, pages: Mapping[str, bytes], replaces: bool) -> None:
    for name, content in pages.items():
        path = folder / f"{name}.html"
        if not replaces and path.exists() and path.read_bytes() != content:
            raise InputError(
                f'The profile "{name}" exists', cause="another is stored under that name", fix="Add --force."
            )
        with atomic_write(path) as file:
            file.write(content)


def _label(file: Path) -> str:
    """A stored page's title, which is its `--display-name`, with the name in its address."""
    with suppress(OSError), file.open(errors="replace") as text:
        if title := re.search("<title>(.*?)</title>", text.read(4096)):
            return f"{html.unescape(title[1])} ({file.stem})"
    return file.stem


def _find(data_path: str | None, path: str, pages: Mapping[str, bytes] | None) -> bytes | None:
    if path == "/":
        stored = sorted(profiles_folder(data_path).glob("*.html")) if pages is None else []
        names = {name: name for name in pages or ()} | {file.stem: _label(file) for file in stored}
        links = {f"/profile/{name}": label for name, label in names.items()}
        return page.of_list(links).encode(errors="replace")
    if route := _ROUTE.fullmatch(path):
        with suppress(OSError):
            return (
                (profiles_folder(data_path) / f"{route[1]}.html").read_bytes()
                if pages is None
                else pages.get(route[1])
            )
    return None


def serve(args: argparse.Namespace, pages: Mapping[str, bytes] | None, invitation: str, path: str) -> int:
    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_GET(self) -> None:
            # Or a web page could read the profile, through a name of its own that leads to loopback.
            if args.address == LOOPBACK and not _LOCAL_HOST.fullmatch(self.headers.get("Host", "localhost")):
                return self.send_error(HTTPStatus.FORBIDDEN, "Ask for localhost, or start with --address")
            if (content := _find(args.data_path, urlsplit(self.path).path, pages)) is None:
                return self.send_error(HTTPStatus.NOT_FOUND, "No such profile")
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(content)

        def log_message(self, *_: Any) -> None:
            pass

    with listening(args):
        httpd = ThreadingHTTPServer((args.address, args.port), Handler)
    host = "localhost" if args.address == LOOPBACK else args.address
    print(f"{invitation} at http://{host}:{httpd.server_port}{path}\nctrl-c to exit", flush=True)
    with httpd, suppress(KeyboardInterrupt):
        httpd.serve_forever()
    return 0
