"""`localneuron replay`: execute an HLO snapshot again, and compare with the outputs that were recorded."""

import argparse
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from localneuron import differences, settings
from localneuron.device.model import Weights
from localneuron.simulations import current_simulation

if TYPE_CHECKING:
    import numpy as np

    from localneuron.observe.snapshots import Snapshot

differences.NotBuilt(
    "Replaying a snapshot that has collectives",
    "A snapshot holds one rank's tensors, and a collective needs the other ranks' too.",
)

_INPUTS, _OUTPUTS = ".inputs.decomposed_hlo_snapshot", ".outputs.decomposed_hlo_snapshot"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", type=Path, help="a .decomposed_hlo_snapshot or .hlo_snapshot.pb file")
    parser.add_argument(
        "--compiler-args", default="", metavar="FLAGS", help="added to the recorded ones: ='--auto-cast=none'"
    )
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="write each result as output<N>.npy")


def run(args: argparse.Namespace) -> int:
    """Return 1 if the execution fails, or if its outputs differ from the recorded ones."""
    from localneuron.compiler import flags
    from localneuron.compiler.cache.log import console

    console.level = logging.ERROR
    snapshot = _with_its_other_half(args.snapshot)
    request = replace(snapshot.request, flags=(*snapshot.request.flags, *flags.split(args.compiler_args)))
    print(f"Replaying {snapshot.name!r} on a {snapshot.instance!r}, with {list(request.flags)}", flush=True)
    with tempfile.TemporaryDirectory(prefix="localneuron-replay-") as home:
        os.environ[settings.HOME.name] = home  # The job that is being debugged may still hold its cores.
        outputs = _execute(replace(snapshot, request=request))
    differing = 0
    for index, output in enumerate(outputs):
        difference = _difference(output, snapshot.outputs[index]) if snapshot.outputs else ""
        differing += bool(difference)
        print(f"output{index}: {_describe(output)}{difference}")
    if args.output:
        _save(outputs, args.output)
    if snapshot.outputs is None:
        print("No outputs were recorded to compare with.")
    else:
        print(f"{len(outputs) - differing} of {len(outputs)} outputs equal the recorded ones, bit for bit.")
    return int(differing > 0)


def _with_its_other_half(path: Path) -> "Snapshot":
    from localneuron.observe import snapshots

    snapshot = snapshots.read(path)
    ours, theirs = (_OUTPUTS, _INPUTS) if snapshot.inputs is None else (_INPUTS, _OUTPUTS)
    other = path.with_name(path.name.removesuffix(ours) + theirs)
    if path.name.endswith(ours) and other.exists():
        half = snapshots.read(other)
        if half.request.fingerprint != snapshot.request.fingerprint:
            raise snapshots.invalid(other, f"it is of another graph than {path.name}", "Move it away.")
        first, second = (half, snapshot) if snapshot.inputs is None else (snapshot, half)
        snapshot = replace(first, outputs=second.outputs)
    if snapshot.inputs is None:
        fix = "Have the snapshot callback return 'inputs outputs'."
        raise snapshots.invalid(
            path, "it holds only outputs, and the file with its inputs is not beside it", fix
        )
    return snapshot


def _execute(snapshot: "Snapshot") -> list["np.ndarray"]:
    from localneuron.device.artifact import Artifact
    from localneuron.device.model import Model
    from localneuron.host import xla

    os.environ[settings.INSTANCE.name] = snapshot.instance
    os.environ[settings.RT_STOCHASTIC_ROUNDING.name] = f"{snapshot.rounding_seed is not None:d}"
    model = Model(Artifact.of(snapshot.request.compile("replay.neff")))
    os.environ[settings.LOGICAL_NC_CONFIG.name] = str(model.artifact.compiled.lnc_size)
    model.load(current_simulation(), among=current_simulation().acquire_cores(as_worker=True))
    inputs = [xla.owned_copy(array) for array in snapshot.inputs or ()]
    outputs = model.execute(
        inputs,
        Weights(current_simulation().executor, model.artifact, {}, in_place=True),
        iter([snapshot.rounding_seed or 0]),
    )
    return [xla.to_numpy(output) for output in outputs]


def _describe(array: "np.ndarray") -> str:
    import numpy as np

    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    parts = [f"{array.dtype}{list(array.shape)}"]
    parts += [f"from {finite.min():.6g} to {finite.max():.6g}"] if finite.size else []
    for kind, count in ("NaN", np.isnan(values).sum()), ("infinite", np.isinf(values).sum()):
        parts += [f"{count} {kind}"] if count else []
    return ", ".join(parts)


def _difference(output: "np.ndarray", expected: "np.ndarray") -> str:
    import numpy as np

    if output.tobytes() == expected.tobytes():
        return ""
    with np.errstate(invalid="ignore"):
        gap = np.abs(output.astype(np.float64) - expected.astype(np.float64)).max()
    return f"; differs from the recorded one by up to {gap:.3g}"


def _save(outputs: Sequence["np.ndarray"], folder: Path) -> None:
    import numpy as np

    from localneuron.files import atomic_update, atomic_write

    with atomic_update(folder) as new:
        for index, output in enumerate(outputs):
            # The format has no bf16 or fp8, and fp32 holds them exactly.
            with atomic_write(new / f"output{index}.npy") as file:
                np.save(file, output if output.dtype.isbuiltin == 1 else output.astype(np.float32))
