"""What would make a profiled NEFF faster, by rules over its predicted timeline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from localneuron.analysis.profile.page import code_under
from localneuron.analysis.units import in_bytes
from localneuron.observe.profiles import summary
from localneuron.observe.profiles.ntff import DeviceProfile, Instruction
from localneuron.targets.chips import KiB

_MOST_ADVICE = 3
_LEAST_SHARE = 0.1  # Of the execution's time. A smaller gain is lost in the prediction's error.
_SMALL_TRANSFER_BYTES = 32 * KiB


class Advice(NamedTuple):
    title: str
    nanoseconds: float  # The most that it could save.
    symptom: str
    fix: str
    rows: Sequence[Instruction]  # Those that it is about.


def _candidates(profile: DeviceProfile) -> Iterator[Advice]:
    totals = summary.summarise(profile)
    dma, tensor, collectives, streaming = (
        [row for row in profile.instructions if row.engine in engines]
        for engines in (["dma"], ["tensor"], ["collectives"], ["vector", "scalar", "gpsimd"])
    )
    busy = list(map(summary.active_ns, (dma, tensor, collectives, streaming)))
    dma_ns, tensor_ns, collectives_ns, streaming_ns = busy
    moved = totals["hbm_read_bytes"] + totals["hbm_write_bytes"]
    small = [row for row in dma if row.read_bytes + row.write_bytes < _SMALL_TRANSFER_BYTES]
    yield Advice(
        "Move less data",
        dma_ns - max(busy[1:]),
        f"DMA is the busiest engine. It moves {in_bytes(moved)}, with "
        f"{totals['mm_arithmetic_intensity']:.3g} "
        "matmul operations a byte, and the core is bound by compute from "
        f"{totals['peak_flops_bandwidth_ratio']:.3g}.",
        "Use a larger batch or a narrower type, or keep a tile in SBUF for all its uses.",
        dma,
    )
    yield Advice(
        "Make DMA transfers larger",
        summary.active_ns(small) * (len(small) > 1),
        f"{len(small):,} of {len(dma):,} transfers are under {in_bytes(_SMALL_TRANSFER_BYTES)}.",
        "Load several tiles at once, over all 128 partitions. That takes more SBUF.",
        small,
    )
    yield Advice(
        "Spill less",
        dma_ns * min(profile.spilled_bytes / max(moved, 1), 1),
        f"{in_bytes(profile.spilled_bytes)} of intermediate values go to HBM and back.",
        "Work in smaller blocks, or fuse the operators around them in a kernel.",
        dma,
    )
    yield Advice(
        "Fill the tensor engine",
        tensor_ns - totals["mfu_estimated_percent"] * profile.duration,
        f"It is busy for {totals['tensor_engine_active_time_percent']:.0%} of the time, and does "
        f"{totals['mfu_estimated_percent']:.0%} of the work that it could do in bf16.",
        "Multiply 16-bit tiles of 128 by 128 with tiles of 128 by 512, and avoid transposes.",
        tensor,
    )
    yield Advice(
        "Do less elementwise work",
        streaming_ns - max(busy[:3]),
        "The vector, scalar and GpSimd engines are busier than the tensor engine and DMA.",
        "Fuse a scale or a bias into its activation, use 16-bit types, and fill all 128 partitions.",
        streaming,
    )
    yield Advice(
        "Spend less time in collectives",
        collectives_ns,
        f"Collectives take {totals['cc_op_active_time_percent']:.0%} of the time.",
        "Join small collectives into one, or shard over fewer cores, each of which then needs more memory.",
        collectives,
    )
    yield Advice(
        "Overlap the engines",
        profile.duration - max(busy),
        f"Even the busiest engine is idle for {1 - max(busy) / (profile.duration or 1):.0%} of the time.",
        "Give each step more independent work: a larger batch, or loading the next tile during this one.",
        (),
    )


def as_markdown(profile: DeviceProfile, roots: Sequence[Path]) -> list[str]:
    """Describe the changes that could save most, each with its costliest source line."""
    lines = [f"# {profile.name}", "", f"One execution is predicted to take {profile.duration / 1e3:,.1f} us."]
    found = (each for each in _candidates(profile) if each.nanoseconds > _LEAST_SHARE * profile.duration)
    ranked = sorted(found, key=lambda advice: -advice.nanoseconds)[:_MOST_ADVICE]
    for number, advice in enumerate(ranked, 1):
        lines += [
            "",
            f"## {number}. {advice.title}",
            "",
            f"- Symptom: {advice.symptom}",
            f"- Fix: {advice.fix}",
        ]
        lines.append(f"- Predicted gain: at most {advice.nanoseconds / profile.duration:.0%} of the time.")
        costliest = summary.lines(replace(profile, instructions=advice.rows))
        if source := next((line.source for line in costliest if line.source), None):
            lines.append(f"- Start at {source.file}:{source.line}")
            lines += ["", f"      {code}"] if (code := code_under(source, roots)) else []
    return lines if ranked else [*lines, "", "No change that the rules know would save a tenth of that."]
