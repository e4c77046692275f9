"""`localneuron sysfs`: make the driver's sysfs tree, or bring it up to date, and print its folder."""

import argparse
import time

from localneuron.observe.activity import sysfs
from localneuron.simulations import current_simulation

_WATCH_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--watch",
        action="store_true",
        help="stay, to follow processes that are killed and writes to idle cores",
    )


def run(args: argparse.Namespace) -> int:
    print(sysfs.refresh(current_simulation().instance), flush=True)
    while args.watch:
        time.sleep(_WATCH_SECONDS)
        sysfs.refresh(current_simulation().instance)
    return 0
