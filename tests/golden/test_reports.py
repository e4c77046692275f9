"""What `check` and `size` wrote in each format: every field stays, and a report still renders."""

import json
from dataclasses import fields
from pathlib import Path

import localneuron
from localneuron.analysis.check import annotations, page, text, upgrade, upgrade_page, upgrade_text
from localneuron.analysis.check.baseline import Baseline
from localneuron.analysis.check.finding import Finding

FOLDER = Path(__file__).with_name("reports_1")


def test_a_report_of_format_1_still_renders():
    report = json.loads((FOLDER / "check.json").read_text())
    assert report["format"] == 1
    for rendered in (text.render(report), page.render(report)):
        assert "aten::sort is not supported" in rendered and "--auto-cast-type=fp16" in rendered


def test_sizes_keep_the_fields_of_format_1():
    table = json.loads((FOLDER / "size.json").read_text())
    assert table["format"] == 1 and table["rows"][0].keys() <= {
        field.name for field in fields(localneuron.Sizing)
    }


def test_a_report_of_format_2_still_renders():
    report = json.loads((FOLDER.with_name("reports_2") / "check.json").read_text())
    assert (report["format"], report["outcome"]) == (2, "FAIL")
    for rendered in (
        text.render(report),
        page.render(report),
        annotations.sarif(annotations.of_report(report)),
    ):
        assert "aten::sort is not supported" in rendered and "would refuse this job" in rendered


def test_a_baseline_of_format_1_still_accepts_its_finding():
    source = {"file": str(FOLDER.with_name("job.py")), "line": 60, "code": "return (x @ x.T).sort().values"}
    known = Finding("unsupported", "error", "aten::sort is not supported", "", "", source)
    assert Baseline(str(FOLDER.with_name("baseline_1.json"))).split([known, known]) == ([known], [known])


def test_an_upgrade_report_of_format_1_keeps_its_fields_and_still_renders():
    report = json.loads(FOLDER.with_name("upgrade_1.json").read_text())
    again = upgrade.compare(report["before"], report["after"])
    assert report.keys() <= again.keys() and again["new_findings"] == report["new_findings"]
    assert (report["format"], report["verdict"]) == (1, again["verdict"])
    for rendered in (upgrade_text.render(report), upgrade_page.render(report)):
        assert "NCC_EVRF013" in rendered and "--auto-cast=matmult" in rendered
