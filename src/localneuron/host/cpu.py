"""Detect the instruction sets of this machine's CPU."""

import itertools
import subprocess
from functools import cache

from localneuron import settings
from localneuron.host.cpu_kernels.vectors import Processor

_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")


@cache
def description() -> dict[str, str]:
    """Return the model and feature fields of the first CPU in /proc/cpuinfo."""
    try:
        with open("/proc/cpuinfo") as info:
            fields = [line.partition(":") for line in itertools.takewhile(str.strip, info)]
    except OSError:
        return _named_by_sysctl()
    return {name.strip(): value.strip() for name, _, value in fields if name.strip() in _FIELDS}


def _named_by_sysctl() -> dict[str, str]:
    """Return the model as macOS names it, such as "Apple M3", which settles its features."""
    try:
        words = "/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"
        return {"model": subprocess.check_output(words, text=True, stderr=subprocess.DEVNULL).strip()}
    except (OSError, subprocess.CalledProcessError):
        return {}


def _has(*features: str) -> bool:
    return set(features) <= set(description().get("flags", "").split())


def _has_avx512() -> bool:
    return settings.HOST_ROUTINES.get() != "avx2" and _has("avx512f", "avx512bw", "avx512dq", "avx512vl")


def has_bf16_instructions() -> bool:
    chosen = settings.HOST_BF16.get()
    return _has_avx512() and _has("avx512_bf16") if chosen is None else chosen


def processor() -> Processor | None:
    """Return the target of our CPU kernels, or None if they are off or this CPU lacks AVX2."""
    if settings.HOST_ROUTINES.get() == "off" or not _has("avx2", "fma", "bmi2"):
        return None
    if not _has_avx512():
        return Processor(lanes=8, registers=16)
    return Processor(lanes=16, registers=32, multiplies_bf16=has_bf16_instructions() and _has("avx512_bf16"))
