"""`localneuron size`: which instances hold a language model, how fast, and at what cost."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from localneuron.analysis.prices import read_prices
from localneuron.analysis.units import columns, in_bytes, rounded, with_range
from localneuron.files import atomic_write
from localneuron.libraries.decoder.config import read_config
from localneuron.runtime_log import printable

if TYPE_CHECKING:
    from localneuron.analysis.sizing import Sizing

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face config: a folder, a file or a name on the hub")
    add("--batch-size", "--batch", type=int, default=1, metavar="N", help="sequences at once (default: 1)")
    add(
        "--seq-len",
        "--length",
        type=int,
        default=2048,
        metavar="N",
        help="the longest sequence (default: 2048)",
    )
    add("--prompt-len", type=int, metavar="N", help="the prompt's tokens (default: --seq-len)")
    add(
        "--dtype",
        default="bf16",
        help="bf16 (the default), fp16 or fp32; or int8 or fp8 for the weights alone",
    )
    add("--training", action="store_true", help="size for training, not for inference")
    add("--instance", action="append", metavar="TYPE", help="consider only this type; repeatable")
    add("--prices", metavar="FILE", help="hourly prices, as CSV or JSON")
    add("--json", metavar="FILE", help="write every row as JSON")


def _cells(row: "Sizing") -> dict[str, str]:
    def time(value: float | None, bounds: Sequence[float] | None) -> str:
        return with_range(value, bounds) if value and bounds else ""

    is_training = row.step_ms is not None
    cells = {
        "instance": row.instance,
        "nodes": str(row.nodes) * is_training,
        "TP": str(row.tp_degree),
        "PP": str(row.pp_degree) * is_training,
        "memory per core": in_bytes(row.hbm_bytes),
        "KV cache": "" if is_training else in_bytes(row.hbm_categories["kv_cache"]),
        "TTFT ms": time(row.ttft_ms, row.ttft_range_ms),
        "TPOT ms": time(row.tpot_ms, row.tpot_range_ms),
        "micro-batch ms": time(row.step_ms, row.step_range_ms),
        "tokens/s": rounded(row.tokens_per_second),
        "$ per million tokens": rounded(row.cost_per_million),
    }
    return {name: cell for name, cell in cells.items() if cell}


def _duplicates(rows: Sequence["Sizing"]) -> dict[str, str]:
    """Map each instance type whose rows only repeat another type's to that other type."""
    figures: dict[str, list[Sizing]] = {}
    for row in rows:
        figures.setdefault(row.instance, []).append(replace(row, instance=""))
    firsts = {
        name: next(other for other in figures if figures[other] == own) for name, own in figures.items()
    }
    return {name: first for name, first in firsts.items() if name != first}


def _lines(rows: Sequence["Sizing"], args: argparse.Namespace) -> Iterator[str]:
    from localneuron.analysis.limits import LARGE_TENSOR_TEXT

    duplicates = _duplicates(rows)
    rows = [row for row in rows if row.instance not in duplicates]
    fitting = [row for row in rows if row.fits]
    job = f"{args.model} for {'training' if args.training else 'inference'}"
    yield f"{job}: batch {args.batch_size}, {args.seq_len:,} tokens, {args.dtype}"
    if fitting:
        best = fitting[0]
        claim = "Cheapest" if best.cost_per_million else "Fastest"
        yield f"{claim} for each token: {best.instance} at TP {best.tp_degree}. Predicted, with ranges:"
        table = [_cells(row) for row in fitting]
        yield from ("", *columns([list(table[0]), *(list(cells.values()) for cells in table)]), "")
    else:
        yield "It fits on no instance. Try a smaller batch, a shorter sequence or a narrower dtype."
    too_large = [row for row in rows if row.hbm_bytes > row.hbm_capacity_bytes]
    for name in dict.fromkeys(row.instance for row in too_large):
        short = sorted((row for row in too_large if row.instance == name), key=lambda row: row.tp_degree)
        least = min(short, key=lambda row: row.hbm_bytes)
        needs = f"{in_bytes(least.hbm_bytes)} per core at best, of {in_bytes(least.hbm_capacity_bytes)}"
        yield f"Too large for {name} at TP {', '.join(str(row.tp_degree) for row in short)}: {needs}."
    for row in (row for row in rows if not row.fits and row not in too_large):
        reason = next(note for note in row.warnings if note.startswith(LARGE_TENSOR_TEXT))
        yield f"Refused on {row.instance} at TP {row.tp_degree}: {reason}"
    yield from (f"{duplicate} has the figures of {name}." for duplicate, name in duplicates.items())
    notes: dict[str, set[int]] = {}
    for row in fitting:
        for warning in row.warnings:
            notes.setdefault(warning, set()).add(row.tp_degree)
    yield from (f"TP {', '.join(map(str, sorted(degrees)))}: {note}" for note, degrees in notes.items())
    if any(row.cost_per_million is None for row in fitting):
        yield "Instances without a known price come last. Give prices with --prices."


def run(args: argparse.Namespace) -> int:
    # Bad files are refused before PyTorch is imported.
    config, prices = read_config(args.model), read_prices(args.prices)
    from localneuron.analysis.sizing import size

    load = {
        name: getattr(args, name) for name in ("batch_size", "seq_len", "dtype", "prompt_len", "training")
    }
    rows = size(config, **load, instances=args.instance, prices=prices)
    if args.json:
        table = {"format": FORMAT_VERSION, "model": args.model, **load, "rows": [asdict(row) for row in rows]}
        with atomic_write(args.json) as file:
            file.write(f"{json.dumps(table, indent=1)}\n".encode())
    print("\n".join(map(printable, _lines(rows, args))))
    return 0
