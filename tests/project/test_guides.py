"""Follow each task guide as a reader would, and compare what its commands print with what it shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

GUIDES = [
    pytest.param(guide, id=guide.stem, marks=[pytest.mark.hub] if "llm" in guide.stem else [])
    for guide in sorted((ROOT / "docs" / "guides").glob("*.md"))
]


def apply_diff(path, diff):
    text = path.read_text()
    for old, new in re.findall(r"(?m)^-(.*\n)((?:\+.*\n)+)", diff):
        assert text.count(old) == 1
        text = text.replace(old, re.sub(r"(?m)^\+", "", new))
    path.write_text(text)


def without_figures(text):
    """Mask long numbers, whose digits depend on the host. Counts and line numbers stay."""
    return re.sub(r" +", " ", re.sub(r"\d+[.,][\d.,]*\d|\b\d{3}\b", "#", text))


def lines_not_printed(folder, block):
    """Run a console block's commands. In their shown output, "..." stands for any text."""
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line, shown in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block):
        result = subprocess.run(line, shell=True, cwd=folder, env=variables, capture_output=True, text=True)
        printed = result.stdout + result.stderr
        print(f"$ {line}\n{printed}")
        assert result.returncode == bool(re.search(r"FAIL|(?m:^error: )", shown))
        for expected in shown.splitlines():
            pattern = ".*".join(map(re.escape, without_figures(expected).split("...")))
            if not re.search(pattern, without_figures(printed)):
                yield expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guides_commands_print_what_it_shows(guide, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"(?s)```(python|diff|console)\n(.*?)```", guide.read_text())
    assert "console" in dict(blocks)
    outdated = []
    for language, block in blocks:
        first_line, _, rest = block.partition("\n")
        if language == "python":
            (tmp_path / first_line.removeprefix("# ")).write_text(block)
        elif language == "diff":
            apply_diff(tmp_path / first_line.removeprefix("--- "), rest)
        else:
            outdated += lines_not_printed(tmp_path, block)
    assert outdated == []
