"""What `localneuron check` says of `torch.compile` on the `neuron` device."""

import json
import re

import pytest

from support import command

BREAKING = """\
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 4)).to("neuron")
@torch.compile(backend="neuron")
def branching(x):
    if x.sum() > 1e9:
        x = x / 2
    return (x.bfloat16() + 1000 - 1000).float()
@torch.compile(backend="neuron")
def looping(x):
    for _ in range(2):
        x = x.sin() + x.sum().item()
    return x
resized = torch.compile(lambda x: x.cos(), backend="neuron", recompile_limit=3)
for rows in range(2, 7):
    x = torch.rand(8, 64).to("neuron")
    branching(x), looping(x)
    resized(x[:rows])
    model(x).sum().backward()
torch.compile(lambda x: x.long().topk(2), backend="neuron")(x)
"""

COMPILED_UPDATE = """\
import torch
model = torch.nn.Linear(4, 4).to("neuron")
optimizer = torch.optim.AdamW(model.parameters())
update = torch.compile(lambda: optimizer.step(), backend="neuron")
for _ in range(3):
    model(torch.rand(2, 4).to("neuron")).sum().backward()
    update()
"""

TOO_LARGE = """\
import torch
layers = [torch.nn.Linear(2**14, 2**14, bias=False, device="neuron") for _ in range(16)]
model = torch.compile(torch.nn.Sequential(*layers), backend="neuron")
loss = model(torch.ones(8, 2**14, device="neuron")).sum()
loss.backward()
"""

LONG_ATTENTION = """\
import torch
x = torch.empty(1, 32, 16384, 128, device="neuron", dtype=torch.bfloat16, requires_grad=True)
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x * 2, x + 1, x - 1, is_causal=True)
for function in (attend, torch.compile(attend, backend="neuron")):
    function(x).sum().backward()
"""


def findings(folder, script, *options):
    (folder / "job.py").write_text(script)
    arguments = "check", "--release", "2.33", "--json", "report.json", *options, "python", "job.py"
    done = command("localneuron", *arguments, cwd=folder, TORCH_NEURONX_NEFF_CACHE_DIR=str(folder / "neffs"))
    report = json.loads((folder / "report.json").read_text())
    return done.returncode, {(x["kind"], x["source"] and x["source"]["line"]): x for x in report["findings"]}


def test_breaks_recompiles_drift_refusals_and_the_gain_have_their_lines(tmp_path):
    status, found = findings(tmp_path, BREAKING)
    assert status == 1 and "NCC_EVRF013" in next(x["title"] for (_, line), x in found.items() if line == 19)
    assert "splits" in found["graph-break", 5]["title"] and found["graph-break", 5]["count"] == 5
    assert "whole function" in found["graph-break", 11]["title"]
    assert re.search(r"8 eager operators take a predicted [\d.]+ ms", found["graph-break", 11]["cause"])
    assert "limit" in found["graph-break", 17]["title"] and found["graph-break", 17]["count"] == 2
    assert "dimension 0 of x changed from 3 to 4" in found["recompile", 17]["cause"]
    assert ("drift", 7) in found
    eager, compiled = map(float, re.findall(r"([\d.]+) ms", found["launch-bound", 18]["cause"]))
    assert 0 < 2 * compiled < eager


def test_watching_a_compiled_optimizer_is_no_graph_break_of_the_program(tmp_path):
    status, found = findings(tmp_path, COMPILED_UPDATE)
    assert status == 0 and not {"graph-break", "recompile"} & {kind for kind, _ in found}, found


@pytest.mark.exhaustive
def test_a_dry_run_finds_that_the_gradients_do_not_fit(tmp_path):
    """The weights take 16 GiB of the core's 24."""
    status, found = findings(tmp_path, TOO_LARGE, "--dry")
    assert status == 1 and list(found) == [("memory", 5)]


def test_long_attention_fits_although_its_scores_would_take_32_gib(tmp_path):
    status, found = findings(tmp_path, LONG_ATTENTION, "--dry")
    assert status == 0, found
