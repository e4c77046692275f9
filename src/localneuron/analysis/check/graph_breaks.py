"""The findings about the graph breaks of `torch.compile`."""

from collections.abc import Iterator

from localneuron.analysis.check.finding import NOTE, WARNING, Finding, located
from localneuron.analysis.check.run import Run, place_of
from localneuron.analysis.units import counted, rounded
from localneuron.errors import is_library
from localneuron.observe.journal import breaks

_TITLES = {
    "split": "A graph break splits a compiled function",
    "skipped": "A graph break leaves a whole function in eager mode",
    "limit": "A compiled function reaches the recompile limit, and runs new cases in eager mode",
}
_FIX_IN_LIBRARY = (
    "The line is a library's. Choose options of it that avoid the line, or compile the parts around it."
)


def findings_of(run: Run) -> Iterator[Finding]:
    nanoseconds, operators = (
        {(place_of(x["source"]), x["effect"]): x["count"] for x in run.grouped(kind, "effect")}
        for kind in (breaks.NANOSECONDS, breaks.OPERATORS)
    )
    found = {(place_of(x["source"]), x["effect"]): x for x in run.grouped(breaks.CALLS, "effect")}
    for key, entry in sorted(found.items(), key=lambda pair: -nanoseconds.get(pair[0], 0)):
        if entry["effect"] == "split" and (key[0], "skipped") in found:
            continue
        calls, total = max(entry["count"], 1), nanoseconds.get(key, 0) / 1e6
        eager = counted(round(operators.get(key, 0) / calls), "eager operator")
        is_in_library = entry["effect"] != "limit" and is_library(entry["source"][0])
        yield Finding(
            "graph-break",
            WARNING if calls > 1 and (entry["effect"] != "split" or not is_in_library) else NOTE,
            _TITLES[entry["effect"]],
            f"{entry['reason'].rstrip('.')}. Further launches and {eager} take a predicted "
            f"{rounded(total / calls)} ms a call and {rounded(total)} ms in all, and nothing is fused across "
            "it",
            _FIX_IN_LIBRARY if is_in_library else entry["fix"],
            located(entry["source"]),
            calls,
        )
