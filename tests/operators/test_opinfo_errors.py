"""PyTorch's own wrong arguments for each operator must raise, and `out=` must keep every write."""

import gc
import warnings
import zlib

import pytest
import torch

import torch_neuronx
from against_eager import EXACT
from operators import opinfo
from torch_xla import _XLAC

# Some of these entries' error inputs are taken.
TAKEN = {
    "aminmax": "in a trace, `out=` may have any dtype that holds the result",
    "gather": "torch-xla takes any dtype for `out=`",
    "masked_scatter": "torch-xla takes a mask of any dtype",
    "multinomial": "a graph cannot check the probabilities' values",
}


@pytest.fixture(autouse=True, scope="module")
def _nothing_left_pending():
    """A caught error keeps its frames' tensors, which would join a later test's graph."""
    yield
    gc.collect()


def sampled(names, one_in):
    for name in names:
        is_sampled = zlib.crc32(name.encode()) % one_in == 0
        yield pytest.param(name, marks=[] if is_sampled else [pytest.mark.exhaustive])


def _on_device(tree):
    def placed(x):
        return x.detach().to("xla") if torch.is_tensor(x) else "xla" if opinfo.is_cpu_device(x) else x

    return opinfo.map_leaves(placed, tree)


def _eagerly(op, call):
    return op(call.input, *call.args, **call.kwargs)


def _in_training(op, call):
    x, args, kwargs = _on_device(call)
    return [y.cpu() for y in opinfo.results_of(op(x, *args, **kwargs)) if torch.is_tensor(y)]


def _in_trace(op, call):
    run, inputs = opinfo.as_one_function(op, [call], lambda x: False)
    return torch_neuronx.trace(run, inputs)(*inputs)


def _raises(execute, op, call):
    try:
        execute(op, call)
    except Exception:
        return True
    return False


def _depends_on_memory(error):
    """Moving the tensors one by one parts those that overlap, and fills those that are expanded."""
    return "memory location" in str(error.error_regex) or "unsupported operation" in str(error.error_regex)


_WITH_ERRORS = [name for name, op in opinfo.ENTRIES.items() if op.error_inputs_func and name not in TAKEN]


@pytest.mark.parametrize("name", list(sampled(_WITH_ERRORS, 12)))
def test_an_error_input_raises(name):
    op = opinfo.ENTRIES[name]
    with warnings.catch_warnings(action="ignore"):
        samples = [error.sample_input for error in op.error_inputs("cpu") if not _depends_on_memory(error)]
        calls = [opinfo.Call(sample.input, sample.args, sample.kwargs) for sample in samples]
        # A few are listed although PyTorch takes them too.
        wrong = [call for call in calls if _raises(_eagerly, op, call)]
        taken = [
            (run.__name__, call)
            for call in wrong
            for run in (_in_training, _in_trace)
            if not _raises(run, op, call)
        ]
    assert not taken


# Each takes a result, and gives an `out=` for it and a way to read that through the tensor that it views.
def _strided(y):
    whole = torch.zeros(*y.shape, 2, dtype=y.dtype).to("xla")
    return whole[..., 1], lambda: whole[..., 1]


def _flat_view(y):
    whole = torch.zeros(y.numel() + 2, dtype=y.dtype).to("xla")
    return whole[1:-1], lambda: whole[1:-1].view(y.shape)


def _empty(y):
    whole = torch.zeros(0, dtype=y.dtype).to("xla")
    return whole, lambda: whole


_WITH_OUT = """
add addmm amax argmax baddbmm cat clamp cumsum eq gather index_select kthvalue lerp linalg.cross logsumexp
max.reduction_with_dim median mm nn.functional.gelu scatter_add sigmoid softmax stack topk tril var where
""".split()


@pytest.mark.parametrize("name", list(sampled([n for n in _WITH_OUT if opinfo.ENTRIES[n].supports_out], 6)))
def test_out_reaches_the_tensor_that_it_is_a_view_of(name, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    op, pending = opinfo.ENTRIES[name], []
    with warnings.catch_warnings(action="ignore"):
        for call in opinfo.calls_of(name, torch.float32, 3, "out"):
            wanted = _eagerly(op, call)
            x, args, kwargs = _on_device(call)
            for make in (_strided, _flat_view, _empty):
                outs, reads = zip(*map(make, opinfo.results_of(wanted)), strict=True)
                op(x, *args, **kwargs, out=outs[0] if torch.is_tensor(wanted) else outs)
                pending += zip([read().clone() for read in reads], opinfo.results_of(wanted), strict=True)
        _XLAC._xla_sync_multi([got for got, _ in pending])
    assert pending
    for got, wanted in pending:
        torch.testing.assert_close(got.cpu(), wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
