"""Each example checks its own results, and must get the verdict that examples/README.md shows."""

import json
import os
import re
import sys

import pytest

from support import ROOT, command

EXAMPLES = ROOT / "examples"
VERDICTS = dict(re.findall(r"(?s)-- python examples/(\w+\.py)\n(.*?)%", (EXAMPLES / "README.md").read_text()))


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_an_example_gets_its_documented_verdict(script, tmp_path):
    assert "localneuron" not in script.read_text()
    check = ["check", "--json", "report.json", "--", sys.executable, script]
    result = command("localneuron", *check, cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == []
    assert os.listdir(tmp_path) == ["report.json"]

    verdict, error = VERDICTS[script.name].rsplit(" ", 1)
    assert verdict in result.stdout
    measured = re.match(r" ([\d.]+)%", result.stdout.partition(verdict)[2])
    assert float(measured[1]) == pytest.approx(float(error), rel=0.5)
