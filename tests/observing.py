"""Check a function that runs in this process, as `localneuron check` checks a command."""

import tempfile
import warnings
from pathlib import Path

from localneuron import settings
from localneuron.analysis.check import summary
from localneuron.observe.journal.entries import Plan
from localneuron.simulations import follow_journal_setting


def report_on(job, *arguments, **keywords):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        Plan(["trn1.32xlarge"], 0.05, carries_on=True).write(Path(folder))
        try:
            with settings.temporarily(settings.JOURNAL.name, folder):
                follow_journal_setting()
                job(*arguments, **keywords)
        finally:
            follow_journal_setting()
        return summary.summarise(Path(folder), ["job"], 0, {}, {})


def numerics_of(job, *arguments, **keywords):
    """The findings, without those about how the job is cut into graphs."""
    findings = report_on(job, *arguments, **keywords)["findings"]
    return [finding for finding in findings if finding["kind"] not in ("sync", "recompile")]


def brief(finding):
    return finding["kind"], finding["severity"], finding["source"]["code"]
