"""`torch_xla.debug.model_comparator`: save tensors in two runs, and report where they differ."""

import argparse
import os
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from localneuron import settings
from localneuron.errors import user_source
from localneuron.files import make_folder
from localneuron.frontends.torch.xla import saving, world


@dataclass
class _Run:
    folder: str | None = None
    saved: Counter[tuple[str, int | None]] = field(default_factory=Counter)  # By name and step.


_run = _Run()


def configure(save_dir: str | None) -> None:
    _run.folder = save_dir
    _run.saved.clear()


def save(name: str | None, tensor: Tensor, step: int | None = None) -> Tensor:
    """Write `tensor` to `<name>.<count>`, if a folder is set. The default name is the caller's line."""
    folder = _run.folder or settings.COMPARATOR_FOLDER.get()
    if folder is None:
        return tensor
    data = tensor.cpu()  # On every rank, since its graph may hold a collective.
    if world.is_master_ordinal():
        if name is None:
            source = user_source()
            name = f"{os.path.basename(source.file)}.l{source.line}" if source else "noname"
        place = make_folder(Path(folder, "" if step is None else f"step-{step}"))
        saving.save(data, place / f"{name}.{_run.saved[name, step]}")
        _run.saved[name, step] += 1
    return tensor


def compare_tensors(
    tensor1: Tensor, tensor2: Tensor, rtol: float = 1e-05, atol: float = 1e-08, max_diffs: int = 25
) -> str:
    """Return a line for each element that differs, with the largest difference first."""
    if tensor1.shape != tensor2.shape:
        return f"Tensors have different shape: {list(tensor1.shape)} vs. {list(tensor2.shape)}\n"
    first, second = tensor1.detach().cpu(), tensor2.detach().cpu()
    errors = (first.double() - second.double()).abs()
    allowed = (torch.maximum(first.double().abs(), second.double().abs()) * rtol).clamp(min=atol)
    differs = errors > allowed
    worst = differs.nonzero()[errors[differs].argsort(descending=True, stable=True)[:max_diffs]].tolist()
    lines = [f"{i}: {first[*i].item()} vs. {second[*i].item()}\terror={errors[*i].item()}\n" for i in worst]
    return "".join(lines) + f"... aborting after {max_diffs} differences\n" * bool(differs.sum() > max_diffs)


def tensor_file_compare(
    path1: str, path2: str, rtol: float = 1e-05, atol: float = 1e-08, max_diffs: int = 25
) -> str:
    report = compare_tensors(torch.load(path1), torch.load(path2), rtol, atol, max_diffs)
    name, _, count = Path(path1).name.rpartition(".")
    step = re.fullmatch(r"step-(\d+)", Path(path1).parent.name)
    title = f'Changes in saved tensor "{name}" with id={count}{f" at step={step[1]}" if step else ""}\n'
    return report and title + "".join(f"  {line}\n" for line in report.splitlines())


def _saved_in(folder: str) -> set[str]:
    files = (path for path in Path(folder).rglob("*.*") if path.suffix[1:].isdecimal() and path.is_file())
    return {str(path.relative_to(folder)) for path in files}


def compare(
    save_dir1: str, save_dir2: str, rtol: float = 1e-05, atol: float = 1e-08, max_diffs: int = 25
) -> str:
    """Report the differences between two runs' folders. The text is empty if there are none."""
    first, second = _saved_in(save_dir1), _saved_in(save_dir2)
    lines = [f"Mismatch: {name} not in {save_dir2}\n" for name in sorted(first - second)]
    lines += [f"Mismatch: {name} not in {save_dir1}\n" for name in sorted(second - first)]
    for name in sorted(first & second):
        paths = os.path.join(save_dir1, name), os.path.join(save_dir2, name)
        lines.append(tensor_file_compare(*paths, rtol, atol, max_diffs))
    return "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Report where the saved tensors of two runs differ.")
    parser.add_argument("save_dir1")
    parser.add_argument("save_dir2")
    parser.add_argument("--rtol", type=float, default=1e-05)
    parser.add_argument("--atol", type=float, default=1e-08)
    parser.add_argument("--max_diffs", type=int, default=25)
    sys.exit(compare(**vars(parser.parse_args())) or 0)
