"""The compatibility page's tables about releases, made from their records."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from localneuron.targets import changes, stacks
from localneuron.targets.chips import CHIPS
from localneuron.targets.releases import BY_NAME, LATEST, MARK, RELEASES, Release

Table = tuple[str, Sequence[str], list[list[str]]]  # The title, the heads and the rows.

_VERSIONS = {
    "neuronx-cc": "neuronx_cc",
    "Runtime": "runtime",
    "torch-xla": "torch_xla",
    "torch-neuronx": "torch_neuronx",
    "Native torch-neuronx": "native_torch_neuronx",
    "nki": "nki",
    "NxD Inference": "nxd_inference",
}
_NAMES = {"new_names": "new", "removed_names": "removed", "unsupported_names": "no longer supported"}


def _release(release: Release) -> list[str]:
    patches = [name for name, row in BY_NAME.items() if row.name == release.name and row.patch]
    versions = ((getattr(release, field) or "").removesuffix(MARK) for field in _VERSIONS.values())
    return [", ".join([release.name, *patches]), release.date, *versions, release.default_instance]


def _history(stack: str, target: str) -> str:
    spans = groupby(RELEASES.values(), lambda release: stacks.support(stack, release, target).state)
    return "; ".join(f"{state} from {next(rows).name}" for state, rows in spans if state != "absent") or "no"


def _changes() -> Iterator[list[str]]:
    for old, new in pairwise(RELEASES.values()):
        for change in changes.between(old, new):
            now = (
                "unconfirmed: AWS announced a change"
                if change.field in new.unconfirmed
                else change.meaning(new)
            )
            yield [new.name, change.title, change.meaning(old), now, change.way_back(old) or "nothing"]


def _names() -> Iterator[list[str]]:
    for table, what in _NAMES.items():
        for name, fix in getattr(LATEST, table).items():
            first = next(row for row in RELEASES.values() if name in getattr(row, table))
            yield [f"`{name}`", f"{what} in {first.name}", fix]


def tables() -> Iterator[Table]:
    from localneuron.compiler.codes import mx, rules

    yield (
        "Releases",
        ["Release", "Date", *_VERSIONS, "Default instance"],
        list(map(_release, RELEASES.values())),
    )
    yield (
        "What runs where",
        ["Stack", *(chip.name for chip in CHIPS)],
        [[x.title, *(_history(key, chip.targets[0]) for chip in CHIPS)] for key, x in stacks.STACKS.items()],
    )
    yield "Changed defaults", ["Release", "What", "Before", "Now", "Restored by"], list(_changes())
    codes = {rule.code.name: rule.code for rule in rules.RULES} | mx.CODES
    yield (
        "Error codes",
        ["Code", "The compiler refuses"],
        [[f"`NCC_{x}`", codes[x].what] for x in sorted(codes)],
    )
    yield "Names by release", ["Name", "Change", "Without it"], list(_names())
