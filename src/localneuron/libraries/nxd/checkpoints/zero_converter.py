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


def _mapped(states: Sequence[State], convert: Callable[[list[Tensor], int, int], Tensor]) -> State:
    """Apply `convert` to each sharded tensor.

    It gets every state's shard, the rows of the parameter, and its expert-parallel degree.
    """
    first = states[0]

    def entry(values: list[Any], index: int) -> Any:
        if not (torch.is_tensor(values[0]) and values[0].dim()):
            return values[0]
        return convert(
            values, (*first["shape_info"][index], 1)[0], first.get("expert_degrees", {}).get(index, 1)
        )

    base = {
        index: {name: entry([each["base_state"][index][name] for each in states], index) for name in table}
        for index, table in first["base_state"].items()
    }
    key = "sharded_master_weights"
    masters = {index: entry([each[key][index] for each in states], index) for index in first.get(key, ())}
    return first | {"base_state": base} | ({key: masters} if masters else {})


def joined(states: Sequence[State]) -> State:
    """Merge the states of all the replicas."""
    if groups := states[0].get("sharding_groups"):
        raise InputError(
            "This ZeRO-1 state cannot be resharded",
            cause=f"it is sharded over the groups {groups}, and not over the model's replicas",
        )

    def join(parts: list[Tensor], rows: int, experts: int) -> Tensor:
        return torch.cat([torch.cat(parts[each::experts])[:rows] for each in range(experts)])

    return _mapped(states, join)


def part(whole: State, rank: int, degree: int) -> State:
    """Cut one replica's state from a merged one."""

    def cut(parts: list[Tensor], rows: int, experts: int) -> Tensor:
        if degree % experts:
            raise InputError(
                f"This ZeRO-1 state cannot be sharded over {degree} replicas",
                cause=f"they must be a multiple of its expert-parallel degree, {experts}",
            )
        own = parts[0].chunk(experts)[rank % experts]
        return Split.even(0, degree // experts, rows, pad=True).cut(own, rank // experts)

    return _mapped([whole], cut)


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
            degrees = None if is_whole else files.degrees_in(source / "optim")
            first = "dp_rank_00_ep_rank_00" if degrees and degrees.expert > 1 else "dp_rank_00"
            owners = [first, *(f"dp_rank_{i:02d}" for i in range(1, degrees.data))] if degrees else ["full"]
            states = [files.read(source / "optim" / f"{owner}_{place}") for owner in owners]
            if "base_state" not in states[0]:
                raise InputError(
                    f"{source} holds no ZeRO-1 state", cause="it loads at any data-parallel degree"
                )
            whole = states[0] if is_whole else joined(states)
            if degree is None:
                files.write(whole, target / f"full_{place}")
            for rank in range(degree or 0):
                files.write(part(whole, rank, degree or 1), target / f"dp_rank_{rank:02d}_{place}")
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
