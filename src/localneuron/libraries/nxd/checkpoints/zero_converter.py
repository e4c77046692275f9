"""`nxd_convert_zero_checkpoints`: move ZeRO-1 state to another data-parallel degree."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localneuron.errors import InputError
from localneuron.files import leaves
from localneuron.libraries.nxd.checkpoints import files, folder
from localneuron.libraries.nxd.splits import Split
from localneuron.libraries.nxd.utilities import exit_with

State = dict[str, Any]


def _mapped(states: Sequence[State], convert: Callable[[list[Tensor], int], Tensor]) -> State:
    """Apply `convert` to each sharded tensor. It gets every state's shard, and the total rows."""
    first = states[0]

    def entry(values: list[Any], index: int) -> Any:
        has_rows = torch.is_tensor(values[0]) and values[0].dim()
        return convert(values, (*first["shape_info"][index], 1)[0]) if has_rows else values[0]

    base = {
        index: {name: entry([each["base_state"][index][name] for each in states], index) for name in table}
        for index, table in first["base_state"].items()
    }
    key = "sharded_master_weights"
    masters = {index: entry([each[key][index] for each in states], index) for index in first.get(key, ())}
    return first | {"base_state": base} | ({key: masters} if masters else {})


def _joined(states: Sequence[State]) -> State:
    return _mapped(states, lambda parts, rows: torch.cat(parts)[:rows])


def _part(whole: State, rank: int, degree: int) -> State:
    return _mapped([whole], lambda parts, rows: Split.even(0, degree, rows, pad=True).cut(parts[0], rank))


def convert(source: Path, output: Path, degree: int | None) -> None:
    """Reshard the optimizer state for `degree` replicas, or with None merge it."""
    folder.check(source)
    names = [path.name for path in sorted((source / "optim").glob("*.pt"))]
    places = dict.fromkeys(
        match[1] for name in names if (match := re.search(r"_(tp_rank_\d+_pp_rank_\d+\.pt)$", name))
    )
    if not places:
        raise files.MissingCheckpointError(
            f"No optimizer state in {source}", cause="its folder optim has none"
        )
    if source.resolve() in output.resolve().parents:
        raise InputError(f"Invalid --output_dir: {output}", cause="it lies inside --input_dir")
    if output.resolve() != source.resolve() and (output / "model").exists():
        cause, fix = "its model would not belong with the converted state", "Choose another --output_dir."
        raise InputError(f"{output} holds another checkpoint", cause=cause, fix=fix)
    with folder.replacing(output, "optim") as new:
        target = new / "optim"
        for place in places:
            is_whole = f"full_{place}" in names
            owners = (
                ["full"]
                if is_whole
                else [f"dp_rank_{i:02d}" for i in range(files.degrees_in(source / "optim")[0])]
            )
            states = [files.read(source / "optim" / f"{owner}_{place}") for owner in owners]
            if "base_state" not in states[0]:
                raise InputError(
                    f"{source} holds no ZeRO-1 state", cause="it loads at any data-parallel degree"
                )
            whole = _joined(states)
            if degree is None:
                files.write(whole, target / f"full_{place}")
            for rank in range(degree or 0):
                files.write(_part(whole, rank, degree or 1), target / f"dp_rank_{rank:02d}_{place}")
        for entry in source.iterdir():
            if entry.name not in (folder.BEGUN, folder.DONE, "optim") and not (output / entry.name).exists():
                for path in leaves(entry):
                    files.link(path, new / path.relative_to(source))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="nxd_convert_zero_checkpoints", description=__doc__)
    parser.add_argument("--input_dir", type=Path, required=True, help="A checkpoint, with its tag.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--dp_size", type=int)
    direction = parser.add_mutually_exclusive_group(required=True)
    for name in ("full", "sharded"):
        direction.add_argument(f"--convert_to_{name}", action="store_true")
    args = parser.parse_args(arguments)
    if args.convert_to_sharded and (args.dp_size or 0) < 1:
        parser.error("--convert_to_sharded needs a --dp_size above 0")
    degree = args.dp_size if args.convert_to_sharded else None
    exit_with(lambda: convert(args.input_dir.expanduser(), args.output_dir.expanduser(), degree))
