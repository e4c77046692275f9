"""What a dry run prints: whether a compiled model fits, and how long each of its graphs takes."""

from localneuron.libraries.sharded.model import ShardedModel
from localneuron.targets.chips import FIXED_CODE_BYTES, GiB


def describe(model: ShardedModel) -> str:
    compiled, sizes = model.buckets[0].artifact.compiled, model.predicted_bytes()
    total = sum(sizes.values())
    fits = total - FIXED_CODE_BYTES * compiled.lnc_size <= compiled.chip.usable_bytes
    lines = [
        f"[localneuron] Predicted for {model.degree} cores of {compiled.target}: "
        f"it {'fits' if fits else 'does not fit'}, with {total / GiB:.2f} GiB of "
        f"{compiled.chip.bank_bytes / GiB:.0f} GiB on each",
        "  " + ", ".join(f"{name} {size / GiB:.2f}" for name, size in sizes.items()),
    ]
    for bucket in model.buckets:
        shapes = " ".join(str(list(shape)) for shape in bucket.shapes[:2])
        lines.append(f"  {bucket.key} {shapes}: {bucket.predicted_seconds * 1e3:.2f} ms predicted")
    return "\n".join(lines)
