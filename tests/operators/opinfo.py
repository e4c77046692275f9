"""Compare traced operators with eager PyTorch on PyTorch's own OpInfo samples.

    python tests/operators/opinfo.py [--dtype float32] [--form in-place] [--samples N] [PATTERN ...]

prints each entry that does not match, and the share that does. It applies none of the tests' tables.
"""

import argparse
import contextlib
import fnmatch
import io
import re
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torch_neuronx
from localneuron.errors import DeviceError

SAMPLES = 12
DTYPES = {
    name: getattr(torch, name) for name in "float32 bfloat16 float16 float64 int64 int32 uint8 bool".split()
}
FORMS = "functional", "in-place", "out"
# Relative and absolute. The device computes doubles in fp32, and integers must be equal.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# The jiterator's entries need a GPU, whatever they declare, and `broadcast_shapes` involves no tensor.
ENTRIES = {op.full_name: op for op in op_db if not op.name.startswith(("jiterator", "broadcast_shapes"))}


class Call(NamedTuple):
    input: Any
    args: tuple
    kwargs: dict


class WrongValuesError(AssertionError):
    """The results have the right shapes and types."""


def entries_for(dtype, form="functional"):
    def has_form(op):
        return {"functional": True, "in-place": op.inplace_variant, "out": op.supports_out}[form]

    return [name for name, op in ENTRIES.items() if dtype in op.supported_dtypes("cpu") and has_form(op)]


def _copied(call):
    return pytree.tree_map_only(torch.Tensor, torch.clone, call, is_leaf=lambda x: isinstance(x, torch.Size))


def _function(op, form):
    def in_place(x, *args, **kwargs):
        op.inplace_variant(x, *args, **kwargs)
        return x

    def into_out(*args, **kwargs):
        results = op(*args, **kwargs)
        out = results.new_empty(0) if torch.is_tensor(results) else tuple(x.new_empty(0) for x in results)
        op(*args, **kwargs, out=out)
        return out

    return {"functional": op, "in-place": in_place, "out": into_out}[form]


def _runs_eagerly(function, call):
    x, args, kwargs = _copied(call)
    try:
        function(x, *args, **kwargs)
    except (RuntimeError, TypeError):
        return False
    return True


def calls_of(name, dtype, limit=SAMPLES, form="functional"):
    """At most `limit` samples, spread over all that the entry has."""
    op = ENTRIES[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = [s for s in op.sample_inputs("cpu", dtype) if form != "in-place" or not s.broadcasts_input]
        calls = [Call(s.input, s.args, s.kwargs) for s in samples]
        if len(calls) > limit:
            calls = [calls[round(i * (len(calls) - 1) / max(limit - 1, 1))] for i in range(limit)]
        # The samples are written for the functional form, and some suit no other.
        return [call for call in calls if form == "functional" or _runs_eagerly(_function(op, form), call)]


def _results_of(value):
    return tuple(x for x in pytree.tree_leaves(value) if x is not None)


def _as_one_function(function, calls):
    """A function that makes all the calls, and its inputs: a tensor that tells the device, then theirs."""
    leaves, tree = pytree.tree_flatten(calls, is_leaf=lambda x: isinstance(x, torch.Size))

    def run(*inputs):
        device, given = inputs[0].device, iter(inputs[1:])

        def placed(x):
            if isinstance(x, torch.Tensor):
                return next(given)
            return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

        # A factory that is given no device would otherwise run eagerly, and prove nothing.
        with device:
            placed_calls = pytree.tree_unflatten(map(placed, leaves), tree)
            results = tuple(_results_of(function(x, *args, **kwargs)) for x, args, kwargs in placed_calls)
        if any(x.device != device for x in _results_of(results) if isinstance(x, torch.Tensor)):
            raise AssertionError("A result left the device")
        return results

    return run, (torch.zeros(()), *(x for x in leaves if isinstance(x, torch.Tensor)))


def _check(got, wanted, tolerance, where):
    def types(results):
        return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else type(x) for x in results]

    if types(got) != types(wanted):
        raise AssertionError(f"{where}\ngave {types(got)}, and not {types(wanted)}")
    for x, y in zip(got, wanted, strict=True):
        x, y = torch.as_tensor(x), torch.as_tensor(y)
        allowed = max(tolerance, TOLERANCES[y.dtype]) if y.dtype in TOLERANCES else 0
        try:
            torch.testing.assert_close(x, y, rtol=allowed, atol=allowed, equal_nan=True)
        except AssertionError as error:
            return WrongValuesError(f"{where}\n{error}")
    return None


def compare(name, calls, *, form="functional", tolerance=0.0, may_read_values=False):
    """Trace the calls as one graph, with every tensor an input, and check each result.

    A value that is read while tracing would be kept, and so match whatever the graph computes. That fails.
    """
    assert calls, "the entry has no samples"
    run, inputs = _as_one_function(_function(ENTRIES[name], form), calls)
    with warnings.catch_warnings(action="ignore"):
        if not may_read_values:
            warnings.filterwarnings("error", "A tensor's value was read during tracing")
        # Tracing comes first, so that a refusal does not wait for eager to run.
        traced = torch_neuronx.trace(run, inputs, compiler_args="--auto-cast=none")
        actual, expected = traced(*inputs), run(*(x.clone() for x in inputs))
    wrong = [
        _check(
            got, wanted, tolerance, f"sample {pytree.tree_map_only(torch.Tensor, torch.Tensor.size, call)}"
        )
        for got, wanted, call in zip(actual, expected, calls, strict=True)
    ]
    for error in filter(None, wrong):
        raise error


def refused_for(error):
    """What the device lacks, if `error` is its compiler's refusal of an operator."""
    lacks = re.search(r"neuronx-cc failed with 70.*the device has no ([^\n]*)", str(error), re.DOTALL)
    return lacks[1] if lacks and isinstance(error, DeviceError) else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--form", choices=FORMS, default="functional")
    parser.add_argument("--samples", type=int, default=SAMPLES)
    args = parser.parse_args()
    dtype, tally = DTYPES[args.dtype], Counter()
    for name in entries_for(dtype, args.form):
        if not any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns):
            continue
        if not (calls := calls_of(name, dtype, args.samples, args.form)):
            continue
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                compare(name, calls, form=args.form, tolerance=TOLERANCES.get(dtype, 0.0))
            tally["match"] += 1
        except Exception as error:
            lacks = refused_for(error)
            tally["refused" if lacks else "differ"] += 1
            text = " ".join(re.sub(r"\[localneuron\].*?cause:", "", str(error), flags=re.DOTALL).split())
            verdict = f"refused: {lacks}" if lacks else f"differs: {type(error).__name__}: {text[:400]}"
            print(name, verdict, flush=True)
    share = tally["match"] / max(tally["match"] + tally["differ"], 1)
    print(dict(tally), f"{share:.1%} of those not refused")


if __name__ == "__main__":
    main()
