"""Record how a Neuron instance rounds, refuses and recompiles, to compare a real one with localneuron.

    python parity.py run results.json [PROBE ...]     # on any instance with torch-neuronx, real or not
    python parity.py compare results.json localneuron-trn1.json

This file stands alone. It uses one core, contacts nothing, and records only the probes' results and versions.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from importlib import metadata

FORMAT = 1
EXACT = "--auto-cast=none"
_SECONDS = 1200  # A real compile is slow.
_MARK = "parity result: "
PROBES = {}


def probe(tolerance=0.0, **variables):
    """Register a function that gives a list of numbers. It runs in a process of its own, with `variables`."""

    def register(function):
        PROBES[function.__name__] = function, tolerance, variables
        return function

    return register


def numbers(*shape):
    """The same on every machine, and between -1 and 1."""
    import torch

    return ((torch.arange(math.prod(shape)) * 7919 % 1999).float() / 1000 - 1).reshape(shape)


def traced(function, *inputs, flags="", example=None):
    import torch_neuronx

    model = torch_neuronx.trace(function, example or inputs, compiler_args=flags.split())
    return model(*inputs).flatten()[:16].tolist()


def matmul_under(flags):
    return traced(lambda x, y: x @ y + 0.1, numbers(128, 128), numbers(128, 128).flip(0), flags=flags)


@probe(1e-5)
def matmul_with_the_default_cast():
    return matmul_under("")


@probe(1e-5)
def matmul_without_casts():
    return matmul_under(EXACT)


@probe(1e-5)
def matmul_in_fp16():
    return matmul_under("--auto-cast=matmult --auto-cast-type=fp16")


@probe(1e-5)
def matmul_in_fp8():
    return matmul_under("--auto-cast=matmult --auto-cast-type=fp8_e4m3")


@probe(1e-5)
def matmul_with_everything_cast():
    return matmul_under("--auto-cast=all")


@probe(1e-5)
def convolution_with_the_default_cast():
    import torch

    return traced(torch.conv2d, numbers(1, 8, 16, 16), numbers(4, 8, 3, 3))


@probe(1e-4)
def softmax_and_gelu():
    import torch

    return traced(lambda x: torch.nn.functional.gelu(x * 4).softmax(-1), numbers(4, 16))


@probe()
def long_sum_in_bf16():
    return traced(lambda x: x.sum(-1), (numbers(2, 8192) + 1).bfloat16())


@probe()
def int64_past_32_bits():
    import torch

    return traced(lambda x: x + 1, torch.tensor([2**31 + 5, 2**40 + 3, 7]))


@probe()
def fp64_inside_a_graph():
    return traced(lambda x: (x + 1e-12) - x, numbers(4).double())


@probe()
def subnormal_numbers():
    return traced(lambda x: x * 0.5, numbers(4) * 1e-39)


@probe(1e-5)
def infinity_in_a_matmul():
    x = numbers(4, 4)
    x[0, 0] = math.inf
    return traced(lambda x, y: x @ y, x, numbers(4, 4))


@probe()
def sorting():
    return traced(lambda x: x.sort()[0], numbers(8))


@probe()
def largest_three():
    return traced(lambda x: x.topk(3)[1], numbers(64))


@probe()
def shape_that_depends_on_data():
    return traced(lambda x: x[x > 0], numbers(8))


@probe()
def input_of_another_shape():
    return traced(lambda x: x + 1, numbers(2, 4), example=(numbers(1, 4),))


@probe()
def index_out_of_range():
    import torch

    table, good, bad = numbers(300, 128), torch.tensor([1, 2]), torch.tensor([1, 5000])
    return traced(torch.nn.functional.embedding, bad, table, example=(good, table))


@probe()
def random_numbers_repeat_between_calls():
    import torch

    import torch_neuronx

    model = torch_neuronx.trace(lambda x: x + torch.rand_like(x), numbers(8))
    return [torch.equal(model(numbers(8)), model(numbers(8)))]


def compiles_of(step):
    import torch_xla
    import torch_xla.debug.metrics as met

    for count in range(2, 7):
        result = step(count, torch_xla.device())
        torch_xla.sync()
        result.cpu()
    return [met.metric_data("CompileTime")[0]]


@probe()
def compiles_for_a_changing_number():
    return compiles_of(lambda count, device: numbers(8).to(device) * (count + 0.5))


@probe()
def compiles_for_a_changing_shape():
    return compiles_of(lambda count, device: numbers(count).to(device) * 2.5)


def small_additions():
    """Rounding to nearest loses each of them."""
    import torch

    import torch_xla

    total = torch.ones(4096, dtype=torch.bfloat16).to(torch_xla.device())
    for _ in range(100):
        total += 0.001
        torch_xla.sync()
    return [total.cpu().float().mean().item()]


@probe(NEURON_RT_STOCHASTIC_ROUNDING_EN="0")
def small_additions_rounded_to_nearest():
    return small_additions()


@probe(1e-2, NEURON_RT_STOCHASTIC_ROUNDING_EN="1")
def small_additions_rounded_stochastically():
    return small_additions()


def outcome_of(name):
    """Its numbers as text, since JSON has no NaN, or the last words of its failure."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"NEURON_RT_NUM_CORES": "1", "NEURON_COMPILE_CACHE_URL": folder, **PROBES[name][2]}
        command = [sys.executable, os.path.abspath(__file__), "probe", name]
        try:
            done = subprocess.run(
                command,
                env=os.environ | variables,
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return {"error": "it timed out"}
    printed = [line.removeprefix(_MARK) for line in done.stdout.splitlines() if line.startswith(_MARK)]
    return json.loads(printed[-1]) if printed else {"error": f"it ended with status {done.returncode}"}


def run_probe(args):
    try:
        outcome = {"values": [repr(float(x)) for x in PROBES[args.name][0]()]}
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    print(f"\n{_MARK}{json.dumps(outcome)}", flush=True)


def run(args):
    if unknown := set(args.probes) - set(PROBES):
        sys.exit(f"Unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(PROBES)}.")
    versions = {name: metadata.version(name) for name in ("torch-neuronx", "neuronx-cc")}
    results = {"format": FORMAT, "versions": versions, "probes": {}}
    for name in args.probes or PROBES:
        results["probes"][name] = outcome = outcome_of(name)
        print(f"{name}: {outcome.get('error', 'ran')}", flush=True)
        with open(args.file, "w") as file:
            print(json.dumps(results, indent=1), file=file)


def agree(ours, theirs, tolerance):
    """Two failures agree, whatever their words."""
    if "error" in ours or "error" in theirs:
        return "error" in ours and "error" in theirs
    pairs = list(zip(ours["values"], theirs["values"], strict=False))
    largest = max((abs(float(x)) for x, _ in pairs if math.isfinite(float(x))), default=0)
    is_close = all(x == y or abs(float(x) - float(y)) <= tolerance * largest for x, y in pairs)
    return is_close and len(ours["values"]) == len(theirs["values"])


def read(path):
    try:
        with open(path) as file:
            results = json.load(file)
        if results["format"] != FORMAT:
            sys.exit(f"{path} has format {results['format']}, and this script reads format {FORMAT}")
        return dict(results["probes"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} holds no results of this script: {error!r}")


def compare(args):
    first, second = read(args.first), read(args.second)
    shared = [name for name in PROBES if name in first and name in second]
    differing = [name for name in shared if not agree(first[name], second[name], PROBES[name][1])]
    for name in differing:
        print(f"{name}\n  {args.first}: {first[name]}\n  {args.second}: {second[name]}")
    print(f"{len(shared) - len(differing)} of {len(shared)} probes agree")
    sys.exit(bool(differing or not shared))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for name, action, words in [
        ("run", run, {"file": None, "probes": "*"}),
        ("compare", compare, {"first": None, "second": None}),
        ("probe", run_probe, {"name": None}),
    ]:
        command = commands.add_parser(name)
        command.set_defaults(action=action)
        for word, count in words.items():
            command.add_argument(word, nargs=count)
    arguments = parser.parse_args()
    arguments.action(arguments)
