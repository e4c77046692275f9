"""`localneuron demo`: the main job from end to end, on a model that needs no download."""

import argparse
import os
import tempfile
from pathlib import Path

from localneuron import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--instance", help=f"The instance type (default: {settings.INSTANCE.default}).")


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="localneuron-demo-") as folder:
        # An instance of its own, so that no running job's cores are in the way.
        os.environ[settings.HOME.name] = folder
        if args.instance:
            os.environ[settings.INSTANCE.name] = args.instance
        from localneuron.tools.demo_job import show

        show(Path(folder))
    return 0
