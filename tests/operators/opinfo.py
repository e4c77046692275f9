"""Compare traced operators with eager PyTorch on PyTorch's own OpInfo samples.

    python tests/operators/opinfo.py [--dtype float32] [--form in-place] [--samples N] [PATTERN ...]

prints each entry that does not match, and the share that does. It applies none of the tests' tables.
"""

import argparse
import contextlib
import fnmatch
import io
import re
import sys
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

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
# XLA takes seconds to build each of their samples, so they get three.
SLOW = {"histogramdd", "linalg.pinv.singular", "pca_lowrank", "svd_lowrank"}


class Call(NamedTuple):
    input: Any
    args: tuple
    kwargs: dict


class WrongValuesError(AssertionError):
    """The results have the right shapes and types."""


class OtherRandomNumbersError(AssertionError):
    """The results have the right shapes and types, and the samples that draw no numbers match."""


class FrozenValueError(AssertionError):
    """The results match, but a tensor's value was read while tracing."""


class RefusedError(Exception):
    """Holds what the device lacks. The samples that it accepts match."""


def entries_for(dtype, form="functional"):
    def has_form(op):
        return {"functional": True, "in-place": op.inplace_variant, "out": op.supports_out}[form]

    return [name for name, op in ENTRIES.items() if dtype in op.supported_dtypes("cpu") and has_form(op)]


def _is_size(x):
    return isinstance(x, torch.Size)


def map_leaves(function, tree):
    return pytree.tree_map(function, tree, is_leaf=_is_size)


def results_of(value):
    return tuple(x for x in pytree.tree_leaves(value) if x is not None)


def _eagerly(function, call):
    x, args, kwargs = map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, call)
    return results_of(function(x, *args, **kwargs))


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


def runs_eagerly(function, call):
    try:
        _eagerly(function, call)
    except (RuntimeError, TypeError):
        return False
    return True


def spread(name, samples, limit):
    """At most `limit` of them, at even distances."""
    limit = min(limit, 3) if name in SLOW else limit
    if len(samples) <= limit:
        return samples
    return [samples[round(i * (len(samples) - 1) / max(limit - 1, 1))] for i in range(limit)]


def calls_of(name, dtype, limit=SAMPLES, form="functional"):
    op = ENTRIES[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = [s for s in op.sample_inputs("cpu", dtype) if form != "in-place" or not s.broadcasts_input]
        calls = [Call(s.input, s.args, s.kwargs) for s in spread(name, samples, limit)]
        # The samples are written for the functional form, and some suit no other.
        return [call for call in calls if form == "functional" or runs_eagerly(_function(op, form), call)]


def stays_on_cpu(name):
    """Tells the arguments that PyTorch takes from the CPU, whatever the device."""
    return lambda x: name == "tensor_split" and not x.is_floating_point() and x.dim() < 2


def is_cpu_device(x):
    return isinstance(x, str | torch.device) and str(x) == "cpu"


def as_one_function(function, calls, is_constant):
    """A function that makes all the calls, and its inputs: a tensor that tells the device, then theirs."""
    leaves, tree = pytree.tree_flatten(calls, is_leaf=_is_size)

    def is_input(x):
        return isinstance(x, torch.Tensor) and not is_constant(x)

    def run(*inputs):
        device, given = inputs[0].device, iter(inputs[1:])
        placed = [next(given) if is_input(x) else device if is_cpu_device(x) else x for x in leaves]
        # A factory that is given no device would otherwise run eagerly, and prove nothing.
        with device:
            placed_calls = pytree.tree_unflatten(placed, tree)
            results = tuple(results_of(function(x, *args, **kwargs)) for x, args, kwargs in placed_calls)
        if any(x.device != device for x in results_of(results) if isinstance(x, torch.Tensor)):
            raise AssertionError("A result left the device")
        return results

    return run, (torch.zeros(()), *filter(is_input, leaves))


def _has_drawn_random_numbers(function, call):
    """OpInfo restores the generator after each call, so it is watched operator by operator."""

    class Watch(TorchDispatchMode):
        has_drawn = False

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            before = torch.get_rng_state()
            result = op(*args, **kwargs or {})
            self.has_drawn |= not torch.equal(before, torch.get_rng_state())
            return result

    with Watch() as watch:
        _eagerly(function, call)
    return watch.has_drawn


def in_doubles(call):
    def widened(x):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return map_leaves(widened, call)


def _difference(got, wanted, tolerance):
    for x, y in zip(got, wanted, strict=True):
        x, y = torch.as_tensor(x), torch.as_tensor(y)
        allowed = max(tolerance, TOLERANCES[x.dtype]) if x.dtype in TOLERANCES else 0
        try:
            torch.testing.assert_close(x, y.to(x.dtype), rtol=allowed, atol=allowed, equal_nan=True)
        except AssertionError as error:
            return error
    return None


def check(function, calls, actual, tolerance):
    """Each call's results must be near eager's, or near what eager gives when it computes in doubles.

    Gives the number of calls that needed the doubles.
    """

    def types(results):
        return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else type(x) for x in results]

    def is_near_doubles(got, call):
        with contextlib.suppress(RuntimeError, TypeError):
            return _difference(got, _eagerly(function, in_doubles(call)), tolerance) is None
        return False

    random, needed_doubles = None, 0
    for call, got in zip(calls, actual, strict=True):
        wanted = _eagerly(function, call)
        where = f"sample {pytree.tree_map_only(torch.Tensor, torch.Tensor.size, call)}"
        if types(got) != types(wanted):
            raise AssertionError(f"{where}\ngave {types(got)}, and not {types(wanted)}")
        if (difference := _difference(got, wanted, tolerance)) is None:
            continue
        if _has_drawn_random_numbers(function, call):
            random = OtherRandomNumbersError(where)
        elif is_near_doubles(got, call):
            needed_doubles += 1
        else:
            raise WrongValuesError(f"{where}\n{difference}")
    if random:
        raise random
    return needed_doubles


def refused_for(error):
    """What the device lacks, if `error` is its compiler's refusal of an operator."""
    lacks = re.search(r"the device has no ([^\n]*)", str(error))
    return lacks[1] if lacks and isinstance(error, DeviceError) else None


def despite_refusals(compare_all, calls):
    """If some calls are refused, the others must still match before the refusal is raised."""
    try:
        return compare_all(calls)
    except DeviceError as error:
        if not refused_for(error):
            raise
        for call in calls if len(calls) > 1 else ():
            try:
                compare_all([call])
            except DeviceError as own:
                if not refused_for(own):
                    raise
        raise RefusedError(refused_for(error)) from None


def compare(name, calls, *, form="functional", tolerance=0.0):
    """Trace the calls as one graph, with every tensor an input, and check each result."""
    assert calls, "the entry has no samples"
    function = _function(ENTRIES[name], form)

    def compare_all(calls):
        run, inputs = as_one_function(function, calls, stays_on_cpu(name))
        with warnings.catch_warnings(record=True, action="always") as caught:
            actual = torch_neuronx.trace(run, inputs, compiler_args="--auto-cast=none")(*inputs)
            with _nan_where_undefined("empty" in name):
                needed_doubles = check(function, calls, actual, tolerance)
        # Such a value is kept, and so would match whatever the graph computes.
        if any("value was read during tracing" in str(warning.message) for warning in caught):
            raise FrozenValueError(name)
        return needed_doubles

    return despite_refusals(compare_all, calls)


@contextlib.contextmanager
def _nan_where_undefined(enabled):
    """Otherwise chance would decide whether fresh memory matches."""
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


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
                if compare(name, calls, form=args.form, tolerance=TOLERANCES.get(dtype, 0.0)):
                    print(name, "needed doubles", file=sys.stderr)
            tally["match"] += 1
        except Exception as error:
            tally["refused" if isinstance(error, RefusedError) else "differ"] += 1
            text = " ".join(re.sub(r"\[localneuron\].*?cause:", "", str(error), flags=re.DOTALL).split())
            print(name, f"{type(error).__name__}: {text[:400]}", flush=True)
    share = tally["match"] / max(tally["match"] + tally["differ"], 1)
    print(dict(tally), f"{share:.1%} of those not refused")


if __name__ == "__main__":
    main()
