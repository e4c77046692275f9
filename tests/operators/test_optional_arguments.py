"""Each optional argument of each ATen call that an OpInfo sample makes, left as None, against eager."""

import itertools
import warnings
import zlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_neuronx
from against_eager import EXACT
from localneuron.errors import DeviceError
from operators import opinfo

# The CPU's kernels read these without a check, so None would crash the process.
_NEEDED = {"save_mean", "save_invstd", "save_var", "running_mean", "running_var"}
# These have no one right result, or run only on the CPU.
_UNDEFINED = (
    "empty _linalg_svd linalg_lstsq _embedding_bag margin_loss_backward _segment_reduce_backward".split()
)


class _Calls(TorchDispatchMode):
    """Collects the first call of each operator that sets each optional argument, with that one as None."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        declared, kwargs = op._schema.arguments, kwargs or {}
        is_fixed = torch.Tag.nondeterministic_seeded not in op.tags and not op._schema.is_mutable
        for position, argument in enumerate(declared if is_fixed else ()):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            is_optional = isinstance(argument.type, torch.OptionalType) and argument.name not in _NEEDED
            if is_optional and given is not None and argument.name not in ("device", "layout", "pin_memory"):
                changed = [None if i == position else x for i, x in enumerate(args)]
                named = {name: None if name == argument.name else x for name, x in kwargs.items()}
                call = opinfo.map_leaves(lambda x: x.detach().clone() if torch.is_tensor(x) else x, changed)
                self.found.setdefault((op, argument.name), opinfo.Call(call[0], tuple(call[1:]), named))
        return op(*args, **kwargs)


def calls_with_none(name):
    op = opinfo.ENTRIES[name]
    has_gradient = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=has_gradient), 30))
    with _Calls() as calls:
        for sample in opinfo.spread(name, samples, 4):
            results = opinfo.results_of(op(sample.input, *sample.args, **sample.kwargs))
            for result in results[:1]:
                if getattr(result, "grad_fn", None) and result.is_floating_point():
                    result.backward(torch.ones_like(result))
    return {
        key: call
        for key, call in calls.found.items()
        if not any(word in key[0].name() for word in _UNDEFINED) and opinfo.runs_eagerly(key[0], call)
    }


def _group(name):
    return zlib.crc32(name.encode()) % 40


_DENSE = [
    name for name in opinfo.entries_for(torch.float32) if "sparse" not in name and name not in opinfo.SLOW
]
_compared = set()


@pytest.mark.parametrize("group", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 40))])
def test_an_optional_argument_may_be_none(group):
    failures = []
    with warnings.catch_warnings(action="ignore"):
        found = {k: v for name in _DENSE if _group(name) == group for k, v in calls_with_none(name).items()}
        for op, argument in found.keys() - _compared:
            _compared.add((op, argument))
            calls = [found[op, argument]]
            run, inputs = opinfo.as_one_function(op, calls, lambda x: False)
            try:
                opinfo.check(op, calls, torch_neuronx.trace(run, inputs, compiler_args=EXACT)(*inputs), 1e-4)
            except Exception as error:
                if not (isinstance(error, DeviceError) and opinfo.refused_for(error)):
                    failures.append(f"{op} without {argument}: {error!r:.300}")
    assert found or group
    assert not failures, "\n".join(failures)
