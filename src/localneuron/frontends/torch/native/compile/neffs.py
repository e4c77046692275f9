"""Compile a program with the backend's flags, through the NEFF cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from localneuron import differences, events, settings
from localneuron.compiler.cache import options as cache_options
from localneuron.compiler.cache.entry import key_of
from localneuron.compiler.cache.options import CacheOptions
from localneuron.compiler.errors import CompileError
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.frontends import cached
from localneuron.frontends.common import options_from
from localneuron.frontends.torch.native.compile import artifacts
from localneuron.frontends.torch.native.compile.errors import NEFFCompilationError
from localneuron.graph import printer
from localneuron.host.executables import ExecutableCache
from localneuron.settings import kernels as kernel_settings
from localneuron.settings import torch_compile
from localneuron.simulations import current_events, current_simulation

differences.Harmless(
    "An entry of `TORCH_NEURONX_NEFF_CACHE_DIR` has the files of the XLA stack's compile cache. They include "
    "its graph's HLO and its lock, so `TORCH_NEURONX_HLO_CACHE_DIR` and `TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR` "
    "stay empty."
)
differences.Matched(
    "Under `torch.compile`, int64 and float64 are computed in 32 bits, and the results are widened again.",
    "manual",
)


@dataclass
class CompileOptions:
    """What `torch_neuronx.compiler` compiles for. By default that is the instance's chip."""

    target: str | None = None
    logical_nc: str | None = None
    optimization_level: str = "-O2"
    model_name: str = "model"
    use_tensorizer: bool = False
    run_fx_passes: bool = True


class _Mode:
    """As on the device, `compile_only` holds for all threads."""

    compile_only: CompileOptions | None = None


@contextmanager
def compile_only(options: CompileOptions | None = None) -> Iterator[None]:
    """Make compiled graphs fill the cache and return zeros, without executing."""
    outer, _Mode.compile_only = _Mode.compile_only, options or CompileOptions()
    try:
        yield
    finally:
        _Mode.compile_only = outer


def only_compiles() -> bool:
    return _Mode.compile_only is not None or torch_compile.COMPILE_ONLY.get()


class Neff(NamedTuple):
    key: str
    compiled: cached.CachedNeff


def _flags(options: CompileOptions) -> list[str]:
    """List the compiler's flags. Those of `NEURON_CC_FLAGS` come last, and so win."""
    instance = current_simulation().instance
    named = options.target or kernel_settings.NKI_TARGET.get() or instance.type.target
    target = kernel_settings.NKI_TARGETS.get(named or "", named)
    lnc = options.logical_nc or (instance.lnc_size if target == instance.type.target else None)
    words = [f"--target={target}", "--native-int64=disabled"]
    words += [f"--logical-nc-config={lnc}"] if lnc else []
    words += [options.optimization_level] if options.optimization_level else []
    words += cache_options.separate(settings.CC_FLAGS.get())[1]
    options_from(words)  # A bad flag must fail before anything is stored.
    return words


def _cache() -> CacheOptions:
    named = torch_compile.NEFF_CACHE_DIR.get()
    return CacheOptions(
        cache_dir=named or None,
        is_native=True,
        no_cache=torch_compile.NEFF_DISABLE_CACHE.get(),
        retry_failed_compilation=True,
        log_level=logging.CRITICAL,
    )


def compiled(name: str, program: Program, options: CompileOptions | None = None) -> Neff:
    """Fetch or compile a program's NEFF."""
    fingerprint, cache = printer.fingerprint(program.graph, program.aliases), _cache()
    try:
        flags = _flags(options or _Mode.compile_only or CompileOptions())
        with artifacts.of_compile(key := key_of(fingerprint, flags), program, flags) as keep:
            found = cached.fetch(program, fingerprint, flags, cache)
            keep(found.neff)
    except CompileError as error:
        raise NEFFCompilationError.of(error) from None
    artifact = Artifact.of(found.neff)
    current_events().record(events.Built(name, artifact, program, found.positions))
    executables = None if cache.no_cache else ExecutableCache.of(cache.location)
    return Neff(key, cached.CachedNeff(artifact, found.positions, flags, executables))
