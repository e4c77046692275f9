"""Imported first, this keeps the peers to the instructions that `LOCALNEURON_HOST_ROUTINES` leaves us."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path


def _hide_avx512() -> bool:
    """From every library in the process. ONNX Runtime has no switch of its own."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("without_avx512.c"), f"{folder}/hide.so"
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-o", library, source], check=True)
        return ctypes.CDLL(library).hide_avx512() == 0


if os.environ.get("LOCALNEURON_HOST_ROUTINES") == "avx2":
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2", ONEDNN_MAX_CPU_ISA="AVX2")
    if not _hide_avx512():
        print("This host cannot trap CPUID, so ONNX Runtime keeps any AVX-512 that it has.")
