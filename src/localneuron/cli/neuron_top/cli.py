"""The terminal loop of `neuron-top`, which draws once a second. Without a terminal it prints one frame."""

import argparse
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live

from localneuron.cli.command import add_version_argument, run_command
from localneuron.cli.neuron_monitor.groups import Moment, Period
from localneuron.cli.neuron_top.screen import Screen

_SECONDS, _FIRST_SECONDS = 1.0, 0.2
_ARROWS = {"A": "up", "B": "down", "C": "right", "D": "left"}
_KEY = re.compile(r"\x1b[\[O][\d;]*(.)|(.)", re.DOTALL)


def main(argv: Sequence[str] | None = None) -> int:
    keys = "Keys: f percent or TFLOPS; arrows and x the tree; 1-9, a and d the tabs; q quits."
    parser = argparse.ArgumentParser(prog="neuron-top", description=keys)
    add_version_argument(parser)
    parser.parse_args(argv)
    return run_command(_run)


def _run() -> int:
    console, start = Console(), Moment.now()
    time.sleep(_FIRST_SECONDS)
    screen = Screen(Period(start, Moment.now(start)))
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        screen.press("x")
        console.print(screen.render(console.width, sys.maxsize))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the terminal is put right.
    settings = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        with Live(console=console, screen=True, auto_refresh=False) as live:
            _interact(screen, live)
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, settings)
    return 0


def _interact(screen: Screen, live: Live) -> None:
    def draw() -> None:
        live.update(screen.render(*live.console.size), refresh=True)

    while True:
        draw()
        due = time.monotonic() + _SECONDS  # From now, or a slow terminal would leave no time for keys.
        while (left := due - time.monotonic()) > 0 and select.select([sys.stdin], [], [], left)[0]:
            typed = os.read(sys.stdin.fileno(), 1024) or b"q"
            for arrow, letter in _KEY.findall(typed.decode(errors="ignore")):
                if letter.lower() == "q":
                    return
                screen.press(_ARROWS.get(arrow, letter.lower()))
                draw()
        screen.period = Period(screen.period.end, Moment.now(screen.period.end))
