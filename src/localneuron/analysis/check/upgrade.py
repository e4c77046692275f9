"""Compare the reports of one command under two releases, as the plain data that `--json` writes."""

from collections.abc import Iterator, Sequence
from typing import Any

from localneuron import masking
from localneuron.analysis.check import verdict
from localneuron.analysis.check.baseline import comparable
from localneuron.analysis.check.finding import ERROR
from localneuron.analysis.check.summary import MOST_LISTED, Report
from localneuron.targets import changes, releases, stacks
from localneuron.targets.instances import INSTANCE_TYPES

Upgrade = dict[str, Any]

FORMAT_VERSION = 1
_UNFINISHED = "stopped", "unfinished", "inconclusive", "unwatched", "crashed"


def _key(finding: dict[str, Any]) -> tuple:
    """Identify a finding across releases. A refusal's wording changes with the release, and its line not."""
    source = finding["source"] or {}
    lines = tuple((each.get("file"), each.get("line")) for each in (source, source.get("library", {})))
    is_by_line = source and finding["kind"] in ("refused", "unsupported", "drift")
    words = finding["cause"] if finding["kind"] == "crash" else finding["title"]
    return finding["kind"], finding["severity"], lines, "" if is_by_line else comparable("title", words)


def _is_whole(report: Report) -> bool:
    """Whether the command ran to its end, so that what the report lacks did not happen."""
    return report["verdict"] not in _UNFINISHED and not (report["command_status"] and report["exit_status"])


def _own_graphs(report: Report) -> list[dict[str, Any]]:
    """The graphs that the run's release compiled. A program may load others from a file."""
    return [
        graph for graph in report["graphs"] if graph["compiled_by"] == releases.find(report["release"]).name
    ]


def _versions(report: Report) -> dict[str, str | None]:
    release, target = (
        releases.find(report["release"]),
        INSTANCE_TYPES[report["instances"][0]["instance"]].target,
    )
    return {
        stacks.PACKAGES[module].distribution: None
        if stacks.absence_of(module, release, target)
        else stacks.version_of(module, release, target).removesuffix(releases.MARK)
        for module in ("neuronxcc", "torch_neuronx", "torch_xla")
    }


def _flags(report: Report, start: str) -> set[str] | None:
    """What the graphs that this release compiled got of one compiler flag, or None if there are none."""
    found = {next((x for x in graph["flags"] if x.startswith(start)), "") for graph in _own_graphs(report)}
    return found or None


def _defaults(before: Report, after: Report) -> Iterator[dict[str, Any]]:
    old, new = releases.find(before["release"]), releases.find(after["release"])
    for change in changes.between(old, new):
        applies = None
        if change.field == "default_instance":
            if not (applies := before["instances"][0]["instance"] != after["instances"][0]["instance"]):
                continue
        elif change.flag:
            flags = [_flags(report, change.flag) for report in (before, after)]
            applies = None if None in flags else flags[0] != flags[1]
        is_confirmed = change.field not in new.unconfirmed
        yield {
            "name": change.field,
            "title": change.title,
            "release": (change.came_in(old, new) if is_confirmed else new).name,
            "before": change.meaning(old),
            "after": change.meaning(new) if is_confirmed else None,
            "affects": change.affects,
            "restored_by": change.way_back(old) or None,
            "applies": applies,
        }


def _figures(report: Report) -> dict[str, Any]:
    row, totals = report["instances"][0], report["totals"]
    speed = row["speed"] or {}
    figures = {name: totals[name] for name in ("graphs", "recompiles", "fallbacks")}
    figures |= {name: speed.get(name) for name in ("ms", "throughput", "cost_per_million")}
    figures |= {name: (speed.get("generation") or {}).get(name) for name in ("ttft_ms", "tpot_ms")}
    figures["hbm_bytes"] = row["hbm_bytes"] or None
    # An overflow has no figure, and a finding of its own.
    figures["drift"] = totals["drift"] if totals["graphs_measured"] else None
    return figures


def _verdict(before: Report, after: Report, new: Sequence[dict[str, Any]]) -> tuple[str, str]:
    if after["outcome"] == verdict.FAIL:
        is_worse = before["outcome"] != verdict.FAIL or any(each["severity"] == ERROR for each in new)
        return "breaks" if is_worse else "fails-both", verdict.FAIL
    if after["outcome"] == verdict.UNKNOWN:
        return "unknown", verdict.UNKNOWN
    if before["graphs"] and not after["graphs"]:
        return "leaves-device", verdict.FAIL
    if not after["graphs"]:
        return "idle", verdict.PASS
    if before["graphs"] and not _own_graphs(after):
        return "loads", verdict.PASS
    return "mends" if before["outcome"] == verdict.FAIL else "passes", verdict.PASS


def compare(before: Report, after: Report, skipped: Sequence[tuple[str, str]] = ()) -> Upgrade:
    """Say what changes from `before` to `after`. `skipped` has the dropped file changes of `after`."""
    old, new = ({_key(finding) for finding in report["findings"]} for report in (before, after))
    added = [finding for finding in after["findings"] if _key(finding) not in old]
    decided, outcome = _verdict(before, after, added)
    figures, versions = (_figures(before), _figures(after)), (_versions(before), _versions(after))
    # A run that ended early may just not have reached a finding's line, and a warning may be an error now.
    worse = {_key(finding)[2] for finding in added if finding["severity"] == ERROR and finding["source"]}
    gone = [
        x for x in before["findings"] if _key(x) not in new and _key(x)[2] not in worse and _is_whole(after)
    ]
    secrets = masking.secrets_of(after["command"])
    return {
        "format": FORMAT_VERSION,
        "report": "upgrade",
        "localneuron": after["localneuron"],
        "command": after["command"],
        "releases": [before["release"], after["release"]],
        "versions": {name: [each[name] for each in versions] for name in versions[0]},
        "outcome": outcome,
        "verdict": decided,
        "exit_status": after["exit_status"] or int(outcome == verdict.FAIL),
        "cut_short": [report["release"] for report in (before, after) if not _is_whole(report)],
        "new_findings": added,
        "kept_findings": [finding for finding in after["findings"] if _key(finding) in old],
        "gone_findings": gone,
        "changed_defaults": list(_defaults(before, after)),
        "effects": {name: [each[name] for each in figures] for name in figures[0]},
        "skipped_changes": [
            {"path": masking.mask_text(path, secrets), "change": change}
            for path, change in skipped[:MOST_LISTED]
        ],
        "before": before,
        "after": after,
    }
