"""`localneuron demo`: the main job from end to end, on a model that needs no download."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

from localneuron import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--instance", help="The instance type (default: the release's).")
    parser.add_argument("--html", metavar="FILE", help="Also write the page of the check that ends the demo.")


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="localneuron-demo-") as folder:
        # An instance of its own, so that no running job's cores are in the way.
        os.environ[settings.HOME.name] = folder
        if args.instance:
            os.environ[settings.INSTANCE.name] = args.instance
        from localneuron.cli.demo_job import show

        show(Path(folder))
        _show_check(Path(folder), args.html)
    return 0


def _show_check(folder: Path, page: str | None) -> None:
    """Check the demo's script. It is copied out of the package, since findings never name our own lines."""
    (folder / "ranker.py").write_text(resources.files(__package__).joinpath("demo_script.txt").read_text())
    print("\nA script with two faults, under `localneuron check -- python ranker.py`:", flush=True)
    check = [sys.executable, "-m", "localneuron.cli.main", "check"]
    options = ["--html", os.path.abspath(page)] if page else []
    # As from an activated environment, so that the report shows the command that a user would type.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    command = [*check, *options, "--", os.path.basename(sys.executable), "ranker.py"]
    subprocess.run(command, cwd=folder, env={**os.environ, "PATH": path}, check=False)
