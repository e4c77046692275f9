"""`localneuron demo`: the main job from end to end, on a model that needs no download."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

from localneuron import settings
from localneuron.cli.run import add_release_option, under_release
from localneuron.errors import InputError
from localneuron.simulations import current_simulation
from localneuron.targets import releases, stacks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--instance", help="The instance type (default: trn1.32xlarge).")
    add_release_option(parser)
    parser.add_argument("--html", metavar="FILE", help="Also write the page of the check that ends the demo.")


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="localneuron-demo-") as folder, under_release(args.release):
        # An instance of its own, so that no running job's cores are in the way.
        os.environ[settings.HOME.name] = folder
        if args.instance:
            os.environ[settings.INSTANCE.name] = args.instance
        _require_trace()
        from localneuron.cli.demo_job import show

        show(Path(folder))
        _show_check(Path(folder), args.html)
    return 0


def _require_trace() -> None:
    """The demo traces its model, which native PyTorch does not. So it avoids that chip unless it is named."""
    if stacks.uses_native_torch() and not settings.INSTANCE.get():
        os.environ[settings.INSTANCE.name] = releases.FIRST.default_instance
    instance = current_simulation().instance.type
    if stacks.uses_native_torch():
        raise InputError(
            f"The demo cannot run under Neuron {releases.selected().name} on {instance.name}",
            cause="it shows torch_neuronx.trace, and the stack there is native PyTorch",
            fix="Name an Inf2 or Trn1 instance, or an earlier release.",
        )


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
