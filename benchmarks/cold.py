"""Measurements that need a process of their own. `inference.py` calls this, and reads its last line."""

import ctypes
import gc
import sys
from pathlib import Path

import torch
from harness import seconds, status_bytes
from subjects import CASTS, export, onnx_runtime, subject

import torch_neuronx


def first_result(route: str, folder: str) -> list[float]:
    """Seconds from a module in memory to its first result."""
    model, inputs = subject("bert")
    if route == "onnx":
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401

        return [seconds(lambda: onnx_runtime(export(model, inputs, Path(folder, "cold.onnx")), inputs)())]
    return [seconds(lambda: torch_neuronx.trace(model, inputs, compiler_args=CASTS[route])(*inputs))]


def memory(path: str, copies: str) -> list[float]:
    """Resident bytes that loading and calling `copies` of a saved model add: at the end, and at the peak."""
    import jax  # noqa: F401  (an import, which jaxlib would otherwise make during the load)

    inputs = torch.load(f"{path}.inputs")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = status_bytes("VmRSS")
    model = torch.jit.load(path)
    if int(copies) > 1:
        model = torch_neuronx.DataParallel(model, device_ids=list(range(int(copies))))
        inputs = [x.repeat(int(copies), *[1] * (x.dim() - 1)) for x in inputs]
    for _ in range(2):
        model(*inputs)
    return [status_bytes("VmRSS") - before, status_bytes("VmHWM") - before]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    print(*{"first_result": first_result, "memory": memory}[sys.argv[1]](*sys.argv[2:]))
