"""Report which of a script's operators the compiler takes. Counts are of HLO instructions."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from localneuron.compiler import flags, refusals
from localneuron.compiler.cache.entry import Entry
from localneuron.compiler.cache.log import tagged
from localneuron.compiler.codes import rules
from localneuron.compiler.passes.expand import expand
from localneuron.compiler.program import Outcome
from localneuron.files import make_folder, write_text
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType
from localneuron.targets import releases

analysis_log = tagged("ANALYZE")

_HLO_TYPES = {"i1": "pred", "complex<f32>": "c64", "complex<f64>": "c128"}
_HLO_NAMES = {"broadcast_in_dim": "broadcast", "dot_general": "dot", "top_k": "topk"}


def _verdicts(entries: Sequence[Entry]) -> Iterator[tuple[Node, str | None]]:
    """Yield each instruction, with the tool that fails on it."""
    for entry in entries:
        request = entry.manifest().request
        options = flags.parse_exactly(request.flags)[0]
        program = expand(request.program, options)
        broken = {
            node for node, remark in rules.remarks(program, options) if remark.outcome is Outcome.REFUSED
        }
        nodes = (node for node in program.graph.nodes if node.op not in ("constant", "result"))
        yield from ((node, _failure_at(node, broken)) for node in nodes)


def _failure_at(node: Node, broken: set[Node]) -> str | None:
    parts = [node, *(inner for region in node.regions for inner in region.walk())]
    if any(map(refusals.refusal_of, parts)) or not broken.isdisjoint(parts):
        return "neuronx-cc"
    return None if all(part.op in refusals.RUNNABLE for part in parts) else "localneuron"


def _kind(node: Node) -> str:
    return (node.source and node.source.operator) or "unknown"


def _call(node: Node) -> str:
    return f"{os.path.basename(node.source.file)} {node.source.line}" if node.source else ""


def _hlo_type(type: TensorType) -> str:
    element = _HLO_TYPES.get(type.dtype) or type.dtype.replace("ui", "u").replace("i", "s").lower()
    layout = ",".join(map(str, reversed(range(len(type.shape)))))
    return f"{element}[{','.join(map(str, type.shape))}]" + (f"{{{layout}}}" if layout else "")


def _hlo(node: Node) -> str:
    results, operands = (
        ", ".join(map(_hlo_type, types)) for types in (node.result_types, (x.type for x in node.operands))
    )
    name = _HLO_NAMES.get(node.op, node.op.replace("_", "-"))
    target = f', custom_call_target="{node.attrs["call_target_name"]}"' if node.op == "custom_call" else ""
    return f"{f'({results})' if node.is_tuple else results} {name}({operands}){target}"


def _distinct(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return list({tuple(row.values()): row for row in rows}.values())


def _report(entries: Sequence[Entry], with_hlo: bool) -> dict[str, Any]:
    verdicts = dict(_verdicts(entries))
    good = [node for node, failure in verdicts.items() if not failure]
    bad = [node for node, failure in verdicts.items() if failure]
    supported: dict[str, Any] = {"aten": Counter(map(_kind, good))}
    unsupported = {
        "aten": _distinct([{"kind": _kind(x), "failureAt": verdicts[x], "call": _call(x)} for x in bad])
    }
    if with_hlo:
        supported["xla"] = list(dict.fromkeys(map(_hlo, good)))
        unsupported["xla"] = _distinct([{"hlo_instruction": _hlo(x), "aten_op": _kind(x)} for x in bad])
    # Rounded down, so that one refusal in a large graph does not read as 100%.
    hundredths = 10_000 * len(good) // len(verdicts) if verdicts else 10_000
    return {
        "torch_neuronx_version": releases.selected().torch_neuronx,
        "neuronx_cc_version": releases.selected().neuronx_cc,
        "support_percentage": f"{hundredths / 100:.2f}%",
        "supported_operators": supported,
        "unsupported_operators": unsupported,
    }


def write_report(entries: Sequence[Entry], folder: Path, with_hlo: bool) -> None:
    if not entries:
        analysis_log.warning("[localneuron] The script executed no graph, so the report is empty.")
    report, path = _report(entries, with_hlo), make_folder(folder.absolute()) / "result.json"
    if path.exists():
        analysis_log.info("Removing existing report %s", path)
    write_text(path, f"{json.dumps(report, indent=4)}\n")
    analysis_log.info("Model analysis completed. Report - %s", path)
