"""The Python API of `libneuronxla`, through which libraries compile HLO."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata

from localneuron import differences, settings
from localneuron.compiler import flags
from localneuron.compiler.cache import options
from localneuron.compiler.cache.entry import Request
from localneuron.compiler.errors import IMPORT_FAILED, GraphError
from localneuron.compiler.program import Program
from localneuron.frontends import cached
from localneuron.graph import hlo, mlir, ops, reader
from localneuron.graph.ir import Graph
from localneuron.targets import releases

Folder = str | os.PathLike[str] | None

_ALIASES = differences.IgnoredOption(
    "The input and output aliases of a module that is given to `neuron_xla_compile`",
    "Each output gets a buffer of its own, so the predicted memory is too high.",
)
differences.Harmless(
    "`create_subdir` of `neuron_xla_compile` has no effect: files in `work_dir` are named after their entry."
)
differences.Matched("`neuron_xla_wlo_compile` changes no layout: its second result is empty.")
differences.Harmless("There is no PJRT plugin; the C API version in `supported_clients` is nominal.")


def configure_environment() -> None:
    """Name the device for libraries that look for it. Nothing else needs configuring here."""
    os.environ.setdefault(settings.PJRT_DEVICE.name, "NEURON")


def supported_clients() -> list[str]:
    clients = {
        "jaxlib": metadata.version("jaxlib"),
        "torch_xla": releases.selected().torch_xla.partition("+")[0],
    }
    return [f"{name} {version} (PJRT C-API 0.54)" for name, version in clients.items()]


def neuron_xla_compile(
    module_bytes: bytes,
    compiler_flags: str | Sequence[str] | None,
    input_format: str = "hlo",
    platform_target: str = "trn1",
    cache_key: str | None = None,
    retry_failed_compilation: bool = False,
    lazy: bool = True,
    use_cache: bool = True,
    cache_dir: Folder = None,
    work_dir: Folder = None,
    create_subdir: bool = True,
) -> bytes:
    """Compile a module through the cache, and return the bytes of its NEFF.

    If `lazy`, a trial run only stores the graph, and gets a NEFF whose outputs are zeros.
    """
    if cache_key is not None and not re.fullmatch(r"[\w.+-]{1,128}", str(cache_key), re.ASCII):
        raise ValueError(f"cache_key must be up to 128 letters, digits and . + - _, not {cache_key!r}")
    label = None if cache_key is None else str(cache_key)
    given = flags.split(compiler_flags)
    chosen, words = options.separate([*settings.CC_FLAGS.get(), *given])[0], options.separate(given)[1]
    chosen = replace(
        chosen,
        cache_dir=os.fspath(cache_dir) if cache_dir else chosen.cache_dir,
        dump=os.fspath(work_dir) if work_dir else chosen.dump,
        no_cache=chosen.no_cache or not use_cache,
        retry_failed_compilation=chosen.retry_failed_compilation or retry_failed_compilation,
    )
    words = [f"--target={platform_target}", *words]
    if stray := flags.parse_exactly(words)[1]:
        raise flags.usage_error(f"unrecognized arguments: {' '.join(stray)}")
    program = Program.of(_read(module_bytes, input_format))
    fingerprint = hashlib.sha256(module_bytes).hexdigest()
    if _has_aliases(module_bytes, input_format):
        _ALIASES.note("the module's input and output aliases")
    if not (lazy and settings.EXTRACT_GRAPHS_ONLY.get()):
        return cached.fetch(program, fingerprint, words, chosen, label=label).neff
    cached.store_uncompiled(program, fingerprint, words, chosen, label)
    zeros = Graph(program.graph.inputs, [ops.full(x.shape, 0, x.dtype) for x in program.graph.outputs])
    return Request.of(Program.of(zeros), fingerprint, words).compile("stub.neff")


def neuron_xla_wlo_compile(*arguments: object, **keywords: object) -> tuple[bytes, bytes]:
    """Like `neuron_xla_compile`, but also return the weight-layout graph, which is empty here."""
    return neuron_xla_compile(*arguments, **keywords), b""  # type: ignore[arg-type]


def _has_aliases(module: bytes, input_format: str) -> bool:
    if input_format == "hlo":
        return "input_output_alias=" in mlir.hlo_text(hlo.module_in(module)).partition("\n")[0]
    return b"tf.aliasing_output" in module


def _read(module: bytes, input_format: str) -> Graph:
    if input_format not in ("hlo", "mlir", "stablehlo"):
        raise ValueError(f"input_format must be hlo, mlir or stablehlo, not {input_format!r}")
    try:
        if input_format == "hlo":
            return hlo.read(module)
        return reader.read(mlir.parse_portable(module) if b"vhlo" in module else mlir.parse(module))
    except (mlir.UnreadableGraphError, reader.DynamicShapeError) as error:
        cause = f"module_bytes is no {input_format} module with fixed shapes ({error})"
        raise GraphError(IMPORT_FAILED, cause=cause) from None
