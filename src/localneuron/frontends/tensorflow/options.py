"""A trace's options, which all come from `NEURON_CC_FLAGS`."""

from typing import NamedTuple

from localneuron import differences, settings
from localneuron.compiler import flags
from localneuron.compiler.cache.options import separate
from localneuron.compiler.flags import Options
from localneuron.compiler.inf1 import flags as inf1_flags
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.frontends.common import options_from
from localneuron.targets.chips import GiB
from localneuron.targets.instances import INSTANCE_TYPES

LARGE_GRAPH = differences.Refusal(
    "Without `--extract-weights`, a model's weights must take less than 2 GiB.",
    "manual",
    raises=DeviceValueError,
)
CANNOT_EXTRACT = differences.Refusal(
    "`--extract-weights` needs one NEFF of a fixed batch size on one core, with less than 16 GiB of weights "
    "(4 GiB on Inf1).",
    "manual",
    raises=DeviceValueError,
)


class TraceOptions(NamedTuple):
    compiler: Options
    words: list[str]  # The compiler's.
    workdir: str | None
    dynamic_batch_size: bool
    extracts_weights: bool


def current(for_inf1: bool) -> TraceOptions:
    parser = (inf1_flags if for_inf1 else flags).Parser(allow_abbrev=False, add_help=False)
    parser.add_argument("--workdir")
    parser.add_argument("--dynamic-batch-size", action="store_true")
    names = [
        name
        for name, row in INSTANCE_TYPES.items()
        if row.chip.uses_neuron_cc == for_inf1 and row.target in (None, row.chip.targets[0])
    ]
    parser.add_argument("--extract-weights", choices=names)
    given, words = parser.parse_known_args(separate(settings.CC_FLAGS.get())[1])
    if for_inf1:
        compiler = inf1_flags.parse(words)
    else:
        target = given.extract_weights and INSTANCE_TYPES[given.extract_weights].target
        compiler = options_from([f"--target={target}", *words] if target else words)
    if given.extract_weights and (given.dynamic_batch_size or compiler.pipeline_cores > 1):
        raise _cannot_extract("it does not work with --dynamic-batch-size or --neuroncore-pipeline-cores")
    return TraceOptions(compiler, words, given.workdir, given.dynamic_batch_size, bool(given.extract_weights))


def _cannot_extract(cause: str) -> DeviceError:
    return CANNOT_EXTRACT.error("--extract-weights cannot be used here", cause=cause)


def check_size(options: TraceOptions, weight_bytes: int, subgraphs: int = 1) -> None:
    size = f"the weights take {weight_bytes / GiB:.2f} GiB"
    if not options.extracts_weights and weight_bytes >= 2 * GiB:
        raise LARGE_GRAPH.error(
            "Message tensorflow.GraphDef exceeds maximum protobuf size of 2GB",
            cause=f"{size}, and a traced model holds them in its graph",
            fix="Add --extract-weights INSTANCE_TYPE to NEURON_CC_FLAGS.",
        )
    limit = 4 if options.compiler.uses_neuron_cc else 16
    if options.extracts_weights and weight_bytes >= limit * GiB:
        raise _cannot_extract(f"{size}, and its limit is {limit}")
    if options.extracts_weights and subgraphs > 1:
        raise _cannot_extract(f"it needs a model of one NEFF, and this one has {subgraphs}")
