"""What `check --json` and `size --json` wrote in format 1: every field stays, and a report still renders."""

import json
from dataclasses import fields
from pathlib import Path

import localneuron
from localneuron.report.check import page, text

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
