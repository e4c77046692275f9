"""The commands and pages that a newcomer meets first."""

import re

import numpy as np
import pytest
import torch

import torch_neuronx
from support import EXACT, ROOT, command, python

PAGES = sorted(page for pattern in ("*.md", "docs/**/*.md", "examples/*.md") for page in ROOT.glob(pattern))


def test_the_demo_runs_anywhere_and_leaves_nothing(tmp_path):
    result = command("localneuron", "demo", "--instance", "inf2.xlarge", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    cast, exact = (float(error) for error in re.findall(r"(\d\.\de-\d+) +[\d.]+ ms", result.stdout))
    assert exact < 1e-5 < 1e-4 < cast < 1e-1
    assert "Predicted for inf2.xlarge: it fits" in result.stdout
    assert "aten::sort is not supported" in result.stdout and "Confirmed by running" in result.stdout
    assert not any(tmp_path.iterdir())


def test_an_unknown_instance_is_named_without_a_traceback():
    result = command("localneuron", "demo", "--instance", "p4d.24xlarge")
    assert result.returncode == 1
    assert "trn1.32xlarge" in result.stderr and "Traceback" not in result.stderr


def test_the_compatibility_page_is_the_generated_one():
    assert (ROOT / "docs" / "compatibility.md").read_text() == command("localneuron", "compatibility").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_between_pages_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path).read_text(errors="replace"))
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def example_in(page):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page.read_text())
    return code


def test_the_readmes_example_runs(tmp_path):
    done = command("python", "-c", example_in(ROOT / "README.md"), cwd=tmp_path)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert 1e-5 < float(done.stdout.split()[-1]) < 1e-1


def test_the_training_guides_examples_run_in_order():
    """They check their own results."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "training.md").read_text())
    assert python("\n".join([*blocks, "print('ran')"])).endswith("ran\n") and len(blocks) == 3


def test_the_predictions_example_runs(capsys):
    exec(example_in(ROOT / "docs" / "predictions.md"), {})
    assert "Predicted for inf2.xlarge: it fits" in capsys.readouterr().out


def test_the_runtime_examples_run(tmp_path):
    layer = torch.nn.Linear(5, 3)
    torch_neuronx.trace(layer, torch.zeros(5), compiler_args=EXACT, compiler_workdir=tmp_path)
    page = (ROOT / "docs" / "runtime-api.md").read_text()
    with_c_names, with_nrtpy = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in with_c_names, with_nrtpy:
        printed = python(example, cwd=tmp_path).splitlines()[0]
        np.testing.assert_allclose(
            np.array(printed.strip("[]").split(), float), layer(torch.ones(5)).detach(), atol=1e-5
        )


def test_an_import_beside_the_real_sdk_stops(tmp_path):
    (tmp_path / "torch_neuronx-2.7.0.dist-info").mkdir()
    (tmp_path / "torch_neuronx-2.7.0.dist-info" / "METADATA").write_text(
        "Name: torch-neuronx\nVersion: 2.7.0\n"
    )
    result = command("python", "-c", "import torch_neuronx", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "also has torch-neuronx 2.7.0" in result.stderr and "environment of its own" in result.stderr


@pytest.mark.parametrize("kind", ["python", "command", "variable"])
def test_each_of_the_manuals_names_works_or_says_that_it_is_not_built(kind):
    code = """
        import sys
        from localneuron.cli.compatibility import manual
        from scripts.survey import status

        rows = [row for row in manual.names() if row[0] == sys.argv[1]]
        rows = [row for row in rows if not row[1].startswith(("tensorflow", "tf"))]  # An extra.
        print(len(rows), *(row[1] for row in rows if not status(*row[:2]) == row[2] != manual.MISSING))
    """
    count, *wrong = python(code, kind, cwd=ROOT).splitlines()[-1].split()
    assert int(count) > 50 and not wrong
