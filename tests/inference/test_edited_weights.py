"""A call sees every edit of a separated weight, and an unchanged weight is not read again."""

import ctypes
import io
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import torch_neuronx
from support import EXACT

X = torch.ones(1, 16)


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.fixture(params=[lambda x: x, reloaded], ids=["traced", "loaded"])
def model(request):
    layer = nn.Linear(16, 16, bias=False)
    return request.param(torch_neuronx.trace(layer, X, inline_weights_to_neff=False, compiler_args=EXACT))


def assert_current(model):
    got = model(X)
    torch.testing.assert_close(got, X @ next(model.parameters()).T)


def test_every_way_to_write(model):
    weight = next(model.parameters())
    edits = [
        lambda: weight.data[1, 1].add_(100),
        lambda: weight.detach()[2, 3:4].fill_(7),
        lambda: weight.numpy().__setitem__((3, 2), 9),
        lambda: weight.untyped_storage().__setitem__(4 * 18 + 3, 0x42),
        lambda: torch.add(weight[5, 1:2], 3, out=weight.data[5, 1:2]),
        lambda: setattr(weight, "data", weight.data.T),
        lambda: setattr(weight, "data", torch.from_numpy(np.eye(16, dtype=np.float32))),
        lambda: weight.data[6, 1].add_(5),
        lambda: weight.share_memory_()[1, 2].add_(5),
    ]
    for edit in edits:
        before = model(X)
        edit()
        assert_current(model)
        assert not torch.equal(before, model(X))


@pytest.mark.parametrize("view_of", [torch.Tensor.numpy, np.from_dlpack, torch.Tensor.detach])
def test_a_view_that_is_kept_across_calls(model, view_of):
    view = view_of(next(model.parameters()))
    for column in (1, 2, 3):
        view[1, column] += 50
        assert_current(model)


@pytest.mark.parametrize("owner_of", [lambda x: x, lambda x: x.data, torch.Tensor.untyped_storage])
def test_an_address_that_is_kept_across_calls(model, owner_of):
    address = owner_of(next(model.parameters())).data_ptr()
    for column in (1, 2, 3):
        before = model(X)
        ctypes.c_float.from_address(address + 4 * (16 + column)).value += 50
        assert_current(model)
        assert model(X)[0, 1] > before[0, 1] + 49


def test_a_weight_that_two_models_share(model):
    other, weight = reloaded(model), next(model.parameters())
    next(other.parameters()).data = weight.data
    for step in range(3):
        weight.data[1, step] += 50
        assert_current(model)
        assert_current(other)


def test_weights_are_neither_compared_nor_prepared_again_once_no_view_is_left(model):
    view = next(model.parameters()).numpy()
    view[1, 1] = 500
    model(X)
    del view
    model(X)
    with mock.patch("numpy.array_equal") as compare:
        prepare = "localneuron.host.program.HostProgram.prepare"
        with mock.patch(prepare, side_effect=AssertionError):
            model.state_dict(), next(model.parameters()).sum()
            assert model(X)[0, 1] > 400
    assert not compare.called
