"""Compare traced operators with eager PyTorch on PyTorch's own OpInfo samples.

    python tests/operators/opinfo.py [--dtype float32] [--samples N] [PATTERN ...]

prints each entry that does not match, and the share that does.
"""

import argparse
import fnmatch
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torch_neuronx

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
TOLERANCES = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}, torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2}}
ENTRIES = {op.full_name: op for op in op_db}


def samples_of(op, dtype, limit):
    """At most `limit` samples, spread over all that the entry has."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    if limit is None or len(samples) <= limit:
        return samples
    return [samples[round(i * (len(samples) - 1) / (limit - 1))] for i in range(limit)]


def results_of(value):
    return [x for x in pytree.tree_leaves(value) if x is not None]


def compare(op, dtype, limit):
    """Trace the entry's samples as one graph, with every tensor an input, and check each result."""
    calls = [(s.input, s.args, s.kwargs) for s in samples_of(op, dtype, limit)]
    assert calls, "the entry has no samples"
    leaves, tree = pytree.tree_flatten(calls, is_leaf=lambda x: isinstance(x, torch.Size))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def run(*inputs):
        device, given = inputs[0].device, iter(inputs[1:])

        def placed(x):
            if isinstance(x, torch.Tensor):
                return next(given)
            return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

        # A factory that is given no device would otherwise run eagerly, and prove nothing.
        with device:
            results = [
                op(x, *args, **kwargs) for x, args, kwargs in pytree.tree_unflatten(map(placed, leaves), tree)
            ]
        results = [results_of(result) for result in results]
        assert all(x.device == device for x in results_of(results) if isinstance(x, torch.Tensor)), (
            "left the device"
        )
        return tuple(tuple(result) for result in results)

    inputs = (torch.zeros(()), *tensors)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = run(*(x.clone() for x in inputs))
        actual = torch_neuronx.trace(run, inputs, compiler_args="--auto-cast=none")(*inputs)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        where = f"sample {index}: {pytree.tree_map_only(torch.Tensor, lambda x: x.shape, calls[index])}"
        torch.testing.assert_close(
            got, wanted, equal_nan=True, msg=lambda text, where=where: f"{where}\n{text}", **TOLERANCES[dtype]
        )


def is_refused(error):
    return "The device would refuse this" in str(error) and "neuronx-cc failed with 70" in str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--samples", type=int, default=12)
    args = parser.parse_args()
    dtype, tally = DTYPES[args.dtype], Counter()
    for name, op in ENTRIES.items():
        if dtype in op.supported_dtypes("cpu") and any(fnmatch.fnmatch(name, p) for p in args.patterns):
            try:
                compare(op, dtype, args.samples)
                tally["match"] += 1
            except Exception as error:
                verdict = "refused" if is_refused(error) else "differ"
                tally[verdict] += 1
                print(
                    f"{name} {verdict}: {type(error).__name__}: {' '.join(str(error).split())[:400]}",
                    flush=True,
                )
    print(
        dict(tally), f"{tally['match'] / max(tally['match'] + tally['differ'], 1):.1%} of those not refused"
    )


if __name__ == "__main__":
    main()
