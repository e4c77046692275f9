import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from localneuron import settings
from localneuron.analysis.check import summary
from localneuron.observe.journal.entries import Plan
from localneuron.simulations import follow_journal_setting
from support import command

JOBS = Path(__file__).with_name("jobs.py")


class Checked(NamedTuple):
    status: int
    text: str
    output: str  # The command's own.
    report: dict
    page: Path

    def at(self, comment):
        """The findings on the line of jobs.py that ends in this comment."""
        lines = enumerate(JOBS.read_text().splitlines(), 1)
        (number,) = (number for number, line in lines if line.endswith(f"  # {comment}"))
        place = str(JOBS), number
        return [
            f
            for f in self.report["findings"]
            if f["source"] and (f["source"]["file"], f["source"]["line"]) == place
        ]


@pytest.fixture(scope="session")
def check(tmp_path_factory):
    def run(jobs, options="", launcher=(sys.executable,)):
        folder = tmp_path_factory.mktemp("check")
        files = "--json", folder / "report.json", "--html", folder / "report.html"
        arguments = *options.split(), *files, "--", *launcher, JOBS, *jobs.split()
        result = command("localneuron", "check", *arguments, cwd=folder, TMPDIR=str(folder))
        output, mark, text = result.stdout.rpartition("localneuron check:")
        assert mark, result.stderr
        return Checked(result.returncode, mark + text, output, json.loads(files[1].read_text()), files[3])

    return run


@pytest.fixture
def observed(tmp_path_factory):
    """Report on a function that runs in this process."""

    def run(job, drift_limit=None, limits=(), **keywords):
        folder = run.folder = tmp_path_factory.mktemp("journal")
        Plan(["trn1.32xlarge"], drift_limit, carries_on=True).write(folder)
        try:
            with settings.temporarily(settings.JOURNAL.name, str(folder)):
                follow_journal_setting()
                job()
        finally:
            follow_journal_setting()
        return summary.summarise(folder, ["job"], 0, dict(limits), {"trn1.32xlarge": 3.6}, **keywords)

    return run


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)
