"""Fixes for findings inside an installed library, whose lines the user cannot rewrite."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from localneuron.analysis.check.finding import NOTE, Finding
from localneuron.errors import is_library
from localneuron.observe.journal.book import Entry


class _Fix(NamedTuple):
    troubles: str  # Kinds of finding, or of recompile.
    driver: str  # What runs the model, or empty for anything.
    path: str  # A part of the path of the library's file, or empty for any.
    text: str


_STATIC_CACHE = (
    'Pass cache_implementation="static", prompts padded to one length, and a logits processor that calls '
    "xm.mark_step(). Some shapes still grow with each token, so serve the model with NxD Inference."
)
_PADDING = (
    'Pad in the collator, with padding="max_length" or pad_to_multiple_of. Set dataloader_drop_last=True in '
    "TrainingArguments, and give evaluation the batch size of training."
)
# The first that matches counts.
_FIXES = (
    _Fix(
        "unsupported",
        "generate",
        "logits_process.py",
        "Sample with top_k, and leave top_p and typical_p at 1.",
    ),
    _Fix("shape constant growth branch sync", "generate", "", _STATIC_CACHE),
    _Fix(
        "fallback",
        "generate",
        "stopping_criteria.py",
        "Generate a fixed length with eos_token_id=None, or serve the model with NxD Inference.",
    ),
    _Fix("shape", "trainer", "", _PADDING),
    _Fix(
        "sync branch",
        "",
        "transformers/masking_utils.py",
        'Load the model with attn_implementation="eager", which never reads the mask.',
    ),
    _Fix(
        "sync",
        "trainer",
        "transformers/trainer.py",
        "In TrainingArguments raise logging_steps, and leave include_num_input_tokens_seen off.",
    ),
)


def _file(entry: Entry) -> str:
    return entry["source"][0] if entry["source"] else ""


def fix_for(trouble: str, entry: Entry) -> str:
    """Empty if the line is the user's own, or if no fix is known."""
    known = (
        fix.text
        for fix in _FIXES
        if trouble in fix.troubles.split()
        and fix.driver in ("", entry["driver"])
        and fix.path in _file(entry)
    )
    # The shape of a batch is the collator's doing, whoever wrote the line that it reaches.
    return next(known, "") if is_library(_file(entry)) or trouble == "shape" else ""


def adapted(finding: Finding, trouble: str, entry: Entry, is_slight: bool) -> Iterator[Finding]:
    """The finding, with a fix that its reader can apply. A library's slight cost with no fix is left out."""
    fix, is_theirs = fix_for(trouble, entry), is_library(_file(entry)) and bool(entry["source"][4:])
    if not is_theirs or trouble in ("shape", "growth"):
        yield replace(finding, fix=fix or finding.fix)
    elif fix:
        yield replace(finding, fix=fix, severity=NOTE if is_slight else finding.severity)
    elif not is_slight:
        package = _file(entry).rpartition("-packages" + os.sep)[2].partition(os.sep)[0] or "the library"
        advice = f"Choose options of {package} that avoid this line, or override the method that holds it"
        yield replace(finding, fix=f"{advice}. There: {finding.fix[0].lower()}{finding.fix[1:]}")
