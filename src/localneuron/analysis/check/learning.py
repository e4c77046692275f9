"""The findings about training that learns less than it should, or nothing."""

from collections.abc import Iterator

from localneuron import settings
from localneuron.analysis.check.finding import ERROR, WARNING, Finding, located
from localneuron.analysis.check.fixes import advice
from localneuron.analysis.check.run import Run
from localneuron.analysis.units import counted, percent
from localneuron.observe.journal.book import Entry
from localneuron.observe.numerics import gradients, updates

_NEARLY_ALL = 0.95
_FEWEST_UNMOVED_STEPS = 3
_TYPE_NAMES = {"f16": "fp16"}


def _underflow(entries: list[Entry]) -> Finding | None:
    total = sum(entry["elements"] for entry in entries)
    share = sum(entry["share"] * entry["elements"] for entry in entries) / total if total else 0
    if share < gradients.NOTABLE_SHARE:
        return None
    worst = max(entries, key=lambda entry: entry["share"])
    cause = f"this line's gradient is at most {worst['peak']:.3g}, which is too small for its number format"
    fix = "Scale the loss with a GradScaler."
    if confirmed := worst["fix"]:
        proof = f"Confirmed by running with it: {percent(confirmed['error'])} then underflows."
        fix = f"{advice(confirmed)}. {proof} A GradScaler is the usual alternative."
    title = f"{percent(share)} of the gradients underflows to zero"
    if share >= _NEARLY_ALL:
        return Finding(
            "underflow", ERROR, f"Training cannot learn: {title}", cause, fix, located(worst["source"])
        )
    return Finding("underflow", WARNING, title, cause, fix, located(worst["source"]))


def _fixes(entries: list[Entry], worst: Entry) -> str:
    kept = next((entry["stochastic"] for entry in entries if entry.get("stochastic")), None)
    stochastic = f"Turn stochastic rounding on, with {settings.RT_STOCHASTIC_ROUNDING.name}=1."
    if fix := worst.get("fix"):
        other = f"{advice(fix)}. Confirmed by running with it: {percent(fix['error'])} is then lost."
    else:
        then, now = (percent(worst[key] / worst["elements"]) for key in ("moved_in_fp32", "moved"))
        other = "Keep fp32 master weights: hold the parameters in float32, and narrow them only to compute, "
        other += (
            f"as torch.autocast and ZeRO-1 do{worst['narrowed_by'] and '. Unset '}{worst['narrowed_by']}. "
        )
        other += f"Confirmed by running the update in fp32: {then} of the elements move, against {now}."
    if kept and 0.5 < kept < 1.5:
        proof = f"the weights then move by {kept:.0%} of the update on average"
        return f"{stochastic} Confirmed by running with it: {proof}.\n{other}"
    return f"{other}\n{stochastic} That could not be confirmed: it moves these weights too seldom to measure."


def _lost_updates(entries: list[Entry]) -> Finding | None:
    """For one optimizer. Each step counts by the size of its update, so a tiny rate counts for little."""
    warm = max((index for index, entry in enumerate(entries) if entry["is_rising"]), default=0)
    entries, is_rising = entries[warm:], entries[-1]["is_rising"]
    share = sum(entry["lost"] for entry in entries) / sum(entry["wanted"] for entry in entries)
    if share < updates.NOTABLE_SHARE:
        return None
    worst = max(entries, key=lambda entry: entry["lost"])
    dtype = _TYPE_NAMES.get(worst["dtype"], worst["dtype"])
    cause = f"a weight in {dtype} stays where it is if its update is under half the gap to the next number"
    cause += f". The weight {worst['worst']!r} loses the most" if worst["worst"] else ""
    cause += ". The warm-up's updates were scaled to the peak learning rate" * worst["is_at_peak"]
    cause += ". The updates were still growing, as in a warm-up, so later steps may lose less" * is_rising
    is_fatal, lost = share >= _NEARLY_ALL and not is_rising, f"loses {percent(share)} of the weights' updates"
    title = f"Training cannot learn: rounding {lost}" if is_fatal else f"Rounding {lost}"
    severity = ERROR if is_fatal else WARNING
    return Finding("lost-updates", severity, title, cause, _fixes(entries, worst), located(worst["source"]))


def _unmoved(run: Run) -> Finding | None:
    # A loss scaler skips its first steps, until its scale is low enough.
    is_excused = any(run.entries("moved")) or any(run.entries("loss scaled")) or any(run.entries("nonfinite"))
    entries = sorted(run.entries("unmoved"), key=lambda entry: (entry["has_no_rate"], -entry["count"]))
    if is_excused or not entries:
        return None
    first, steps = (
        entries[0],
        sum(e["count"] for e in entries if e["has_no_rate"] == entries[0]["has_no_rate"]),
    )
    if steps < _FEWEST_UNMOVED_STEPS:
        return None
    title, source = f"no weight moved in {counted(steps, 'step')}", located(first["source"])
    if first["has_no_rate"]:
        fix = "Set a learning rate. If a scheduler starts at 0, call its step()."
        return Finding("lost-updates", WARNING, title.capitalize(), "the learning rate was 0", fix, source)
    cause = "the gradients are zero, or the updates are too small even for fp32"
    fix = "Check the learning rate, and that the loss gives gradients which nothing zeroes too early."
    return Finding("lost-updates", ERROR, f"Training cannot learn: {title}", cause, fix, source)


def findings_of(run: Run) -> Iterator[Finding]:
    found: list[Finding | None] = []
    for process in run.processes:
        found.append(_underflow([entry for entry in process if entry["kind"] == "underflow"]))
        groups: dict[str, list[Entry]] = {}
        for entry in process:
            if entry["kind"] == "update":
                groups.setdefault(entry["group"], []).append(entry)
        found += map(_lost_updates, groups.values())
    yield from filter(None, found if any(found) else [_unmoved(run)])
