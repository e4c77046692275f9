"""A change in a library's private interface fails loudly, and a removed operator does not fail at all."""

import re

import pytest

from localneuron import interfaces
from localneuron.errors import HostError
from localneuron.interfaces import Use
from localneuron.targets.stacks import PACKAGES
from localneuron_submodules import may_be_hidden
from support import ROOT, python

SOURCE = ROOT / "src" / "localneuron"
LIBRARY = """
def step(model, batch): ...
def old_step(model, batch): ...
def _helper(): return lambda: step(1, 2)
def train(): return _helper()
"""


@pytest.mark.parametrize(
    ("name", "use", "cause"),
    [
        ("some_library.step", Use("model batch", "some_library.train"), None),
        ("some_library.step", Use(keywords="batch scale"), "no longer takes scale"),
        ("jaxlib._jax.batched_device_put", Use("aval sharding", keywords="force_copy"), None),
        ("jaxlib._jax.batched_device_put", Use("sharding aval"), r"takes \(aval, sharding, xs"),
        ("some_library.gone", Use(), "some_library.gone is gone"),
        ("some_library.step", Use("batch"), r"takes \(model, batch\), and no longer \(batch\)"),
        (
            "some_library.old_step",
            Use("model", "some_library.train"),
            "no longer called by some_library.train",
        ),
    ],
)
def test_a_change_is_named(tmp_path, monkeypatch, name, use, cause):
    (tmp_path / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    if cause is None:
        assert interfaces.check(name, use) is None
    else:
        with pytest.raises(HostError, match=cause):
            interfaces.check(name, use)


def test_every_private_name_of_pytorch_that_the_source_uses_exists():
    pattern = r"(?<![\w.\"`])(?:torch(?:\.[a-zA-Z]\w*)*\._[a-zA-Z]|_C\.\w)[\w.]*\w"
    names = {x for file in SOURCE.rglob("*.py") for x in re.findall(pattern, file.read_text())}
    names = {f"torch.{x}" if x.startswith("_C") else x for x in names if not x.startswith("torch.neuron")}
    interfaces.require(names)
    assert len(names) > 50


def test_a_removed_overload_stops_the_import_and_is_named():
    code = """
        import torch, torch._decomp, torch._refs
        from localneuron.frontends.torch import private

        private.aten.view = torch.ops.aten.relu  # It has none of the overloads of a view but the default.
        try:
            import torch_neuronx
        except RuntimeError as error:
            print(error)
    """
    assert re.search(r"does not work with torch 2.*has no overload name 'dtype'", python(code), re.DOTALL)


def test_every_package_of_the_sdk_can_be_hidden():
    assert all(map(may_be_hidden, PACKAGES))
    assert not any(map(may_be_hidden, ["localneuron", "_localneuron_torch", "numpy", "torch"]))


def test_a_patch_that_pytorch_passes_by_stops_the_import_and_removed_operators_do_not():
    code = """
        import sys, torch, torch._decomp, torch._refs, torch.utils.checkpoint as checkpoints

        # A PyTorch whose `checkpoint` has moved on to other helpers.
        theirs = checkpoints.checkpoint
        exec("def checkpoint(function, *args): return function(*args)", vars(checkpoints))
        try:
            import torch_neuronx
        except RuntimeError as error:
            print(error)
        checkpoints.checkpoint = theirs

        # One that lacks every operator that the tables name, but for those of tensors, packing and a ReLU.
        from localneuron.frontends.torch import private
        kept = "_pack_padded_sequence _to_copy clone copy_ detach empty empty_strided relu".split()
        private._Aten.__getattr__ = lambda self, name: vars(self).setdefault(
            name, getattr(torch.ops.aten, name) if name in kept else private.MissingOp(name)
        )
        import torch_neuronx
        print(torch_neuronx.trace(torch.nn.ReLU(), torch.ones(2))(torch.tensor([-1.0, 2.0])).tolist())
    """
    output = python(code)
    assert "is no longer called by torch.utils.checkpoint.checkpoint" in output
    assert output.endswith("[0.0, 2.0]\n")
