"""Find the declared differences in the source. Importing it instead would need every framework."""

import ast
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from localneuron import differences

# The page's sections, in order, by where a declaration stands. The longest prefix decides.
AREAS = {
    "frontends/names": "Differences between releases",
    "frontends/support": "Differences between releases",
    "packages": "Differences between releases",
    "compiler/passes/": "Numerics and operators",
    "frontends/torch/lowerings/": "Numerics and operators",
    "host/": "Numerics and operators",
    "compiler/": "Compiling",
    "frontends/torch/": "Tracing and inference",
    "frontends/torch/lazy/": "Lazy execution",
    "frontends/torch/dispatch/": "Lazy execution",
    "frontends/jit": "Lazy execution",
    "frontends/torch/xla/": "torch_xla",
    "frontends/torch/xla/distributed/": "Distributed training",
    "device/collectives/": "Distributed training",
    "compiler/cache/": "The compile cache",
    "cli/neuron_cc_wrapper": "The compile cache",
    "frontends/compile_cache": "The compile cache",
    "frontends/libneuronxla": "The compile cache",
    "frontends/cached": "The compile cache",
    "cli/neuron_parallel_compile/": "The compile cache",
    "observe/dumps": "Dumps and snapshots",
    "observe/snapshots": "Dumps and snapshots",
    "": "Running",
    "frontends/nki/": "Kernels and custom operators",
    "kernels/": "Kernels and custom operators",
    "host/cpp/": "Kernels and custom operators",
    "libraries/nxd/": "Training large models",
    "libraries/nxd_training/": "Training large models",
    "libraries/": "Serving language models",
    "frontends/jax/": "JAX",
    "frontends/tensorflow/": "TensorFlow",
    "compiler/inf1/": "Inf1",
    "frontends/mxnet/": "Inf1",
    "frontends/torch/inf1/": "Inf1",
    "device/pipeline": "Inf1",
    "cli/neuron_cc": "Inf1",
    "libraries/byteps/": "BytePS",
    "cli/bpslaunch/": "BytePS",
    "libraries/neuronperf/": "Tools",
    "analysis/": "Tools",
    "observe/activity/": "Tools",
    "observe/profiles/": "Tools",
    "cli/": "Tools",
}


class Declaration(NamedTuple):
    area: str
    kind: type
    summary: str
    detail: str  # Its evidence, or its reason.


def read() -> list[Declaration]:
    root = Path(differences.__file__).parent
    return [found for path in sorted(root.rglob("*.py")) for found in _in_file(path, root)]


def _in_file(path: Path, root: Path) -> Iterator[Declaration]:
    text, name = path.read_text(encoding="utf-8"), path.relative_to(root).as_posix()
    if "differences." not in text:
        return
    area = AREAS[max(filter(name.startswith, AREAS), key=len)]
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Call(ast.Attribute(ast.Name("differences"), called), args, keywords):
                if dataclasses.is_dataclass(kind := getattr(differences, called)) and isinstance(kind, type):
                    fields = dataclasses.fields(kind)[:2]
                    given = dict(zip((field.name for field in fields), args, strict=False))
                    given |= {keyword.arg or "": keyword.value for keyword in keywords}
                    texts = (
                        ast.literal_eval(given[f.name]) if f.name in given else f.default for f in fields
                    )
                    yield Declaration(area, kind, *map(str, texts))
