"""Train from an NxD Training YAML file. It starts the workers, unless torchrun has done so."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from localneuron import settings
from localneuron.errors import InputError
from localneuron.frontends.torch.xla import world
from localneuron.frontends.torch.xla.distributed import launching
from localneuron.libraries.nxd.utilities import exit_with
from localneuron.libraries.nxd_training import config, plan, training
from localneuron.settings.large_training import COMPILE

_PROGRAM = "python -m neuronx_distributed_training"


def _file_and_overrides(arguments: Sequence[str] | None) -> tuple[Path, list[str]]:
    parser = argparse.ArgumentParser(_PROGRAM, description=__doc__)
    parser.add_argument("words", nargs="*", metavar="FILE | KEY=VALUE", help="The file, then overrides.")
    parser.add_argument(
        "--config-path", default="conf", help="With --config-name, Hydra's way to name the file."
    )
    parser.add_argument("--config-name")
    args = parser.parse_intermixed_args(arguments)
    if args.config_name:
        name = (
            args.config_name if args.config_name.endswith((".yaml", ".yml")) else f"{args.config_name}.yaml"
        )
        return Path(args.config_path, name), args.words
    if not args.words:
        parser.error("name a YAML file")
    return Path(args.words[0]), args.words[1:]


def launch(file: Path, overrides: Sequence[str] = ()) -> None:
    settings_of_run, is_worker = config.read(file, overrides), torch.distributed.is_torchelastic_launched()
    if not is_worker and settings_of_run.trainer.num_nodes > 1:
        raise InputError(
            "A job of several nodes needs torchrun",
            cause=f"trainer.num_nodes is {settings_of_run.trainer.num_nodes}",
            fix="Start each node with torchrun --nnodes=N ... -m neuronx_distributed_training FILE.",
        )
    workers = world.world_size() if is_worker else settings_of_run.trainer.devices
    planned = plan.make(settings_of_run, workers)
    os.environ.update(planned.environment())
    samples = training.samples_of(planned)
    if is_worker or workers == 1:
        training.fit(planned, *samples)
    else:
        launching.run_workers(lambda _: training.fit(planned, *samples), (), workers, "fork")


def main(arguments: Sequence[str] | None = None) -> None:
    file, overrides = _file_and_overrides(arguments)
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"

    def run() -> None:
        if (
            COMPILE.get()
            and not settings.PARALLEL_COMPILE.get()
            and not torch.distributed.is_torchelastic_launched()
        ):
            tool = [sys.executable, "-m", "localneuron.cli.neuron_parallel_compile"]
            os.execv(sys.executable, [*tool, *sys.orig_argv])
        launch(file, overrides)

    exit_with(run)
