"""`tf-neuron-auto-multicore`: copy a compiled SavedModel, marked to be loaded on several cores."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from localneuron.cli.command import run_command


def _run(words: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="tf-neuron-auto-multicore", description=__doc__.partition(": ")[2])
    parser.add_argument("model_dir", type=Path, help="a SavedModel that a trace made")
    parser.add_argument("--num_cores", type=int, required=True, help="how many cores take calls in turn")
    parser.add_argument("--new_model_dir", type=Path, required=True, help="the folder to make")
    given = parser.parse_args(words)
    from localneuron.frontends.tensorflow import files

    files.replicate(given.model_dir, given.num_cores, given.new_model_dir)
    return 0


def main(words: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(words))


if __name__ == "__main__":
    sys.exit(main())
