"""A job whose estimated memory is near a core's gets a warning, and one well beyond it an error."""

import json
import sys

import pytest

from support import command

# The loss and its gradient keep four tensors of the size of the logits: 1 GiB for each 1,024 tokens.
SCRIPT = """
import sys
import torch
import torch_xla

device = torch_xla.device()
head = torch.nn.Linear(256, 65536, bias=False, device=device)
x = torch.zeros(int(sys.argv[1]), 256, device=device, requires_grad=True)
torch.nn.functional.cross_entropy(head(x), torch.zeros(len(x), dtype=torch.long, device=device)).backward()
torch_xla.sync()
"""


@pytest.mark.parametrize(
    ("tokens", "expected"), [(4096, []), (14336, ["warning"]), (17408, ["warning"]), (65536, ["error"])]
)
def test_the_verdict_follows_the_estimate(tmp_path, tokens, expected):
    (tmp_path / "job.py").write_text(SCRIPT)
    options = "--dry --instance trn1.2xlarge --json report.json --".split()
    command("localneuron", "check", *options, sys.executable, "job.py", str(tokens), cwd=tmp_path)
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [each["severity"] for each in findings if "fit in a core" in each["title"]] == expected
