"""`localneuron size`: which instance to choose for a model, how fast it is there, and at what cost."""

import argparse
import json
import re
from dataclasses import asdict, fields

from localneuron.analysis.prices import read_prices
from localneuron.analysis.sizing.job import RECOMPUTE, STACKS, Job
from localneuron.cli.run import add_release_option, under_release
from localneuron.files import write_text
from localneuron.runtime_log import printable

FORMAT_VERSION = 2


def _scaled(text: str, units: dict[str, float], example: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+) *([a-z]*)", text.strip().lower().replace("_", ""))
    if not match or match[2] not in units:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is no amount such as {example}")
    return float(match[1]) * units[match[2]]


def _milliseconds(text: str) -> float:
    return _scaled(text, {"": 1, "ms": 1, "s": 1e3}, "200, 200ms or 0.2s")


def _count(text: str) -> float:
    return _scaled(text, {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}, "50000000, 5e7 or 50M")


def _sizes(text: str) -> int | list[int]:
    if not re.fullmatch(r"-?\d{1,12}(, ?\d{1,12})*", text):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is neither a whole number nor a list such as 1,8,32")
    return [int(part) for part in text.split(",")] if "," in text else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face config or pipeline: a folder, a file or a name on the hub",
    )
    add(
        "--batch-size",
        "--batch",
        type=_sizes,
        metavar="N[,N]",
        help="sequences at once (default: a sweep from 1 to 256; in training, 1)",
    )
    add(
        "--seq-len",
        "--length",
        type=int,
        metavar="N",
        help="the longest sequence (default: the prompt and the output, or 2048)",
    )
    add(
        "--dtype",
        help="bf16, fp16 or fp32; or int8, fp8 or mxfp4 for the weights (default: a quantised checkpoint's, "
        "or bf16)",
    )
    add("--instance", action="append", metavar="TYPE", help="consider only this type; repeatable")
    add_release_option(parser)

    add = parser.add_argument_group("serving").add_argument
    add(
        "--prompt-len",
        type=int,
        metavar="N",
        help="a request's input tokens (default: the rest of --seq-len)",
    )
    add(
        "--output-len",
        type=int,
        metavar="N",
        help="its output tokens (default: the rest, or an eighth of --seq-len)",
    )
    add("--prefill-batch", type=int, metavar="N", help="prompts encoded at once (default: 1)")
    add("--stack", metavar="NAME", help=f"{', '.join(STACKS)} (default: one that has the model)")
    add(
        "--buckets",
        type=_sizes,
        metavar="N[,N]",
        help="the compiled lengths (default: the stack's)",
    )
    add(
        "--max-ttft",
        type=_milliseconds,
        metavar="MS",
        help="the longest TTFT, or latency of an encoder or a pipeline",
    )
    add("--max-tpot", type=_milliseconds, metavar="MS", help="the longest TPOT at full load")
    add("--requests-per-second", type=float, metavar="N", help="the load to serve")
    add("--images", type=int, metavar="N", help="images in each prompt; count their tokens in --prompt-len")
    add("--image-size", type=int, metavar="N", help="an image's side in pixels (default: the config's)")
    add("--steps", type=int, metavar="N", help="a diffusion pipeline's steps (default: 50)")

    add = parser.add_argument_group("training", "Each of these sizes for training.").add_argument
    add("--training", action="store_true", help="train all weights, with Adam and ZeRO-1")
    add("--lora-rank", type=int, metavar="N", help="train only LoRA adapters of this rank")
    add("--recompute", choices=RECOMPUTE, help="what the backward pass computes again (default: selective)")
    add(
        "--global-batch",
        "--global-batch-size",
        type=int,
        metavar="N",
        help="the sequences of one optimizer step",
    )
    add(
        "--nodes",
        type=int,
        metavar="N",
        help="instances that train together (default: the fewest that hold it)",
    )
    add("--tokens", type=_count, metavar="N", help="give hours and dollars for this many tokens, such as 50M")

    add = parser.add_argument_group("prices and output").add_argument
    add(
        "--prices",
        metavar="LIST",
        help="on-demand (the default), reserved, or a CSV or JSON file of hourly prices",
    )
    add(
        "--compare",
        action="append",
        default=[],
        metavar="NAME:TOKENS/S:$/HOUR",
        help="add a row for your own hardware; repeatable",
    )
    add("--all", action="store_true", help="print every row that fits")
    add("--json", metavar="FILE", help="write every row as JSON")
    add("--html", metavar="FILE", help="write a page with throughput and cost against latency")


def run(args: argparse.Namespace) -> int:
    # Bad arguments and files are refused before PyTorch is imported.
    from localneuron.analysis.sizing import page, report, sources

    given = {field.name: getattr(args, field.name) for field in fields(Job)}
    given["batch_size"] = "sweep" if args.batch_size is None else args.batch_size
    job = Job(**given).checked()
    rivals, prices = [report.Rival.parse(text) for text in args.compare], read_prices(args.prices)
    sources.read(args.model)
    from localneuron.analysis.sizing import planning

    with under_release(args.release):
        plan = planning.plan(args.model, job, args.dtype, args.instance, prices)
    if args.json:
        stored = {
            "format": FORMAT_VERSION,
            "model": args.model,
            **job.arguments(),
            **{
                name: getattr(plan, name)
                for name in ("dtype", "release", "model_type", "parameters", "active_parameters")
            },
            "recommendation": list(report.recommendation(plan, rivals)),
            "compare": [{**rival._asdict(), "cost_per_million": rival.cost_per_million} for rival in rivals],
            "rows": [asdict(row) for row in plan.rows],
        }
        write_text(args.json, f"{json.dumps(stored, indent=1)}\n")
    if args.html:
        write_text(args.html, page.page(plan, args.model, rivals))
    print("\n".join(map(printable, report.lines(plan, args.model, rivals, args.all))))
    return 0
