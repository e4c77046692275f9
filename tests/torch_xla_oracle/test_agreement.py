"""Small programs must do what they did on the real torch-xla: outcome, values, graphs and fallbacks."""

import json
from pathlib import Path

import pytest

from support import EXACT, command

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "answers.json").read_text())
# Of the same programs on later versions, the answers that differ from those.
LATER = json.loads((HERE / "later_answers.json").read_text())

# Why programs differ, and which.
REASONS = {
    "Recorded with functionalization, which Neuron turns off. Without it, torch-xla does as we do.": [
        "prod, backward",
        "cumprod, backward",
        "tensor: an address",
        "tensor: gradients of sums",
        "tensor: gradients of transposes",
    ],
    "torch-xla's value is wrong. We give PyTorch's, with a finding.": ["elu, backward", "count_nonzero"],
    "torch-xla has this kernel on Neuron, and not on its CPU device.": ["nearest upsampling, backward"],
    "The manual rules out complex numbers.": ["magnitudes of a spectrum"],
    "A small CPU input reaches a CPU kernel by chance. We refuse a CPU input of any size.": [
        "conv1d, operand 0 on the CPU",
        "conv_transpose2d, operand 0 on the CPU",
    ],
    "Our newer PyTorch builds it from other operators.": ["cosine_similarity, operand 1 on the CPU"],
    "torch-xla builds it from other operators, which moves one graph.": [
        "huber_loss, backward",
        "bce with logits, operand 1 on the CPU",
        "normal from a generator",
    ],
    "torch-xla tells 3 from 4.0 by their types here, and we do not.": [
        "addcmul, numbers: from zero",
        "masked_fill, numbers: from zero",
    ],
    "An activation's parameter is a constant here.": [
        "leaky_relu, numbers: other floats",
        "leaky_relu, numbers: from zero",
    ],
}


def agrees(ours, real):
    if isinstance(real, dict):
        return ours.keys() == real.keys() and all(agrees(ours[key], real[key]) for key in real)
    if isinstance(real, list):
        return isinstance(ours, list) and len(ours) == len(real) and all(map(agrees, ours, real))
    return ours == (pytest.approx(real, rel=2e-3, abs=2e-5) if isinstance(real, float) else real)


def test_programs_do_as_on_torch_xla():
    done = command("python", "record.py", cwd=HERE, NEURON_CC_FLAGS=EXACT)
    assert done.returncode == 0, done.stderr[-2000:]
    ours, explained = json.loads(done.stdout), {name for names in REASONS.values() for name in names}
    assert list(ours) == list(ANSWERS), "A program's place gives its size, so record the answers anew."
    differ = {name: (ours[name], real) for name, real in ANSWERS.items() if not agrees(ours[name], real)}
    assert {name: pair for name, pair in differ.items() if name not in explained} == {}
    assert differ.keys() == explained
    assert len(ANSWERS) >= 500 and len(differ) <= 0.05 * len(ANSWERS)


@pytest.mark.parametrize(("release", "version"), [("2.26", "2.8.1"), ("2.27", "2.9.0")])
def test_a_later_release_does_as_its_torch_xla(release, version):
    changed = {name for answers in LATER.values() for name in answers}
    done = command(
        "python", "record.py", *changed, cwd=HERE, NEURON_CC_FLAGS=EXACT, LOCALNEURON_RELEASE=release
    )
    ours, real = json.loads(done.stdout), ANSWERS | LATER[version]
    assert {name: ours[name] for name in changed if not agrees(ours[name], real[name])} == {}
