"""Many architectures through each interface, from cold caches and in the steady state, as ratios to peers.

python benchmarks/wide.py                                   a selection that takes about five minutes
python benchmarks/wide.py -m small large -i trace xla       groups of models, through these interfaces
python benchmarks/wide.py -m fresh --torch-xla PYTHON       beside the real torch-xla too
python benchmarks/wide.py -m lstm -i xla --cpu-time         on a busy machine
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import THREADS, Targets, ratio
from wide_interfaces import DECODERS, INTERFACES, JAX_MODELS
from wide_models import SUBJECTS

Row = dict[str, float]

PEERS = {"onnx_runtime": "ONNX Runtime", "openvino": "OpenVINO"}
_EIGHT = ["lstm", "gru", "dcgan", "llama", "wav2vec2", "segformer", "regnet", "vae-decoder"]
DEFAULT = {
    "trace": _EIGHT,
    "xla": _EIGHT,
    "native": ["llama", "dcgan"],
    "native-compiled": ["llama"],
    "nxdi": ["llama"],
    "jax": ["jax-small"],
    "check": ["bert-base"],
}
# For each interface and column, the most that the geometric mean may be, and the most for any one model.
TARGETS: dict[tuple[str, str], tuple[float, float | None]] = {
    ("trace", "over eager"): (0.5, 1.25),
    ("trace", "over ONNX Runtime"): (0.7, None),
    ("trace", "over OpenVINO"): (1, None),
    ("trace-bf16", "over ONNX Runtime"): (0.4, None),
    ("xla", "cold, in eager calls"): (60, None),
    ("xla", "over eager"): (0.8, 1.25),
    ("check", "over eager"): (1, None),
    ("check", "dry, over eager"): (0.25, None),
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    models, interfaces = ["small", "large", "fresh", *SUBJECTS, *JAX_MODELS], set(INTERFACES) - {"torch-xla"}
    add = parser.add_argument
    add("-m", "--models", nargs="+", choices=models, metavar="NAME", help=", ".join(models))
    add("-i", "--interfaces", nargs="+", choices=sorted(interfaces), default=list(DEFAULT))
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        help="of traced models, beside eager PyTorch",
    )
    add("--torch-xla", metavar="PYTHON", help="a Python of this version that has the real torch-xla")
    add("--cpu-time", action="store_true", help="compare CPU time on one thread, for a busy machine")
    add("--rounds", type=int, default=3, help="of steady calls")
    return parser.parse_args()


def _models(interface: str, chosen: list[str] | None) -> list[str]:
    if not chosen:
        return DEFAULT.get(interface, _EIGHT)
    if interface == "jax":
        return [name for name in JAX_MODELS if name in chosen or name.removeprefix("jax-") in chosen]
    names = [name for name, subject in SUBJECTS.items() if name in chosen or subject.group in chosen]
    return [name for name in names if interface != "nxdi" or name in DECODERS]


def _measured(interface: str, names: list[str], args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    threads = str(1 if args.cpu_time else THREADS)
    variables = {
        **dict.fromkeys(("LOCALNEURON_THREADS", "OMP_NUM_THREADS"), threads),
        "NEURON_CC_FLAGS": "--log_level=ERROR",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "WIDE_CPU_TIME": str(int(args.cpu_time)),
        "WIDE_PEERS": " ".join(args.peers),
        "WIDE_ROUNDS": str(args.rounds),
    }
    if interface.startswith("native"):
        variables["LOCALNEURON_RELEASE"] = "2.33"
    if interface == "torch-xla":
        variables |= {"WIDE_LIBRARIES": json.dumps(sys.path), "PJRT_DEVICE": "CPU", "PYTHONPATH": ""}
    python = args.torch_xla if interface == "torch-xla" else sys.executable
    with tempfile.NamedTemporaryFile("r") as results:
        command = [
            python,
            str(Path(__file__).with_name("wide_interfaces.py")),
            interface,
            results.name,
            *names,
        ]
        subprocess.run(command, env=os.environ | variables, stdout=subprocess.DEVNULL, check=False)
        found = {times["model"]: times for times in map(json.loads, results)}
    return {name: found.get(name, {"error": "its process died"}) for name in names}


def _row(times: dict[str, Any], real: dict[str, Any]) -> Row:
    eager = statistics.median(times["eager"])
    row = {"eager, ms": eager * 1e3}
    if "cold" in times:
        row |= {"cold, s": times["cold"], "cold, in eager calls": times["cold"] / eager}
    if "warm-up" in times:
        row["next five steps, s"] = times["warm-up"]
    for peer, title in {"eager": "eager", **PEERS}.items():
        if peer in times:
            row[f"over {title}"] = ratio(times["ours"], times[peer])
    if "dry" in times:
        row["dry, over eager"] = ratio(times["dry"], times["eager"])
    if "cold" in real:
        row["cold, over torch-xla"] = times["cold"] / real["cold"]
        row["over torch-xla"] = statistics.median(times["ours"]) / statistics.median(real["ours"])
    return row


def _report(interface: str, rows: dict[str, Row], targets: Targets) -> None:
    columns = {title: dict[str, float]() for row in rows.values() for title in row}
    for name, row in rows.items():
        for title, value in row.items():
            columns[title][name] = value
    means = {title: statistics.geometric_mean(values.values()) for title, values in columns.items()}
    print(f"  {'':<18}", *(f"{title:>{len(title) + 2}}" for title in columns))
    for name, row in {**rows, "geometric mean": means}.items():
        print(f"  {name:<18}", *(f"{row.get(title, float('nan')):{len(title) + 2}.2f}" for title in columns))
    if interface == "check" and list(rows) != DEFAULT["check"]:
        return  # Its targets are for that model. A small one's process is mostly imports.
    for title, values in columns.items():
        mean_limit, each_limit = TARGETS.get((interface, title), (None, None))
        if mean_limit:
            targets.at_most(f"{interface}, {title}: geometric mean", means[title], mean_limit)
        if each_limit:
            worst = max(values, key=values.__getitem__)
            targets.at_most(f"{interface}, {title}: the worst, {worst}", values[worst], each_limit)


def main() -> int:
    args, targets = _arguments(), Targets()
    for interface in args.interfaces:
        if not (names := _models(interface, args.models)):
            continue
        print(
            f"{interface} ({'CPU time on one thread' if args.cpu_time else f'{THREADS} threads'})", flush=True
        )
        found = _measured(interface, names, args)
        real = _measured("torch-xla", names, args) if interface == "xla" and args.torch_xla else {}
        for name, times in found.items():
            if "error" in times:
                print(f"  {name} FAILED: {times['error']}")
                targets.missed.append(name)
        rows = {name: _row(t, real.get(name, {})) for name, t in found.items() if "error" not in t}
        _report(interface, rows, targets)
    return 1 if targets.missed else 0


if __name__ == "__main__":
    sys.exit(main())
