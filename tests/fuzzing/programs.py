"""Random programs of views, writes, broadcasts, mixed types, gradients and graph cuts.

Values stay small multiples of a quarter, so that no order of summing can change a result. Only the last step
may be inexact. `python tests/fuzzing/programs.py FIRST LAST` lists the seeds that differ from eager.
"""

import gc
import importlib
import os
import random
import re
import sys
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_neuronx
from localneuron.host import xla

sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
from random_views import VIEWS, any_dim, overlaps

STEPS = 10
FLOATS = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
LARGEST = 256

# In an expression, `a` and `b` are tensors, `d` is a dimension of `a`, `i` holds indices into it, `n` is a
# number and `t` a type.
BINARY = """
    a + b; a - b; a * b; torch.add(a, b, alpha=2); torch.maximum(a, b); torch.minimum(a, b); a == b; a < b
    torch.where(a > b, a, b); a & b; a | b; a ^ b; torch.logical_or(a, b); a.masked_fill(b > 0, n)
    torch.div(a, b.abs() + 1, rounding_mode='floor'); a % (b.abs() + 1); a.fmod(b.abs() + 1); a.clamp(min=b)
    a @ b; a @ a.mT; torch.cat([a, b], d); torch.stack([a, a * 2], d)
    torch.outer(a.flatten(), b.flatten()[:3]); a.type_as(b); torch.addcmul(a, a, b)
    torch.einsum('...i,...j->ij', a, a + 1); torch.lerp(a, b, 0.5)
"""
UNARY = """
    a + n; n - a; a * n; a / 2; a // 2; a % 3; a ** 2; -a; ~a; a.abs(); a.sign(); a.relu(); a.floor()
    a.round(); a >= n; a.clamp(-2, 3); a.to(t); a.abs().to(t); a.sum(d); a.sum()
    a.sum(d, keepdim=True, dtype=t); a.amax(d); a.min(d)[0]; a.argmax(d); a.any(d); a.all(); a.cumsum(d)
    a.cummax(d)[0]; a.flip(d); a.roll(1, d); a.triu(); a.repeat_interleave(2, d)
    a.repeat(2, *[1] * a.dim()); F.pad(a, (1, 2), value=n); F.pad(a, (-1, 1)); a.index_select(d, i); a[i]
    a[..., i]; a.gather(d, a.argmin(d, keepdim=True)); a.index_add(d, i, a.index_select(d, i))
    a.index_fill(d, i, n); a.scatter(d, a.argmax(d, keepdim=True), n); a.detach().topk(1, d)[0]
    torch.full_like(a, n); torch.where(a > 0, n, a); F.embedding(i, a); F.max_pool1d(a, 2)
    F.conv1d(a, a[:, :, :2]); a.diff(dim=d); a << 1; F.one_hot(i, 7); a.count_nonzero(d); a.new_ones(3)
    a.clone(); a.unbind(d)[-1].contiguous()
"""
WRITES = """
    a.add_(b); a.sub_(b); a.mul_(b); a.copy_(b); a.add_(n); a.mul_(n); a.fill_(n); a.zero_(); a.neg_()
    a.relu_(); a.clamp_(-1, 2); a.masked_fill_(b > 0, n); a.index_fill_(d, i, n)
    a.index_add_(d, i, a.index_select(d, i)); a.__setitem__(i, n); a.__setitem__(a > 0, n)
    a.__setitem__(-1, b); a.__setitem__(slice(None, None, 2), b); torch.add(a, b, out=a); a.cumsum_(d)
    a.tril_(); a.addcmul_(b, b); a.data.add_(1); torch._foreach_mul_([a], 2)
    a.index_put_((i,), a.new_ones(()), accumulate=True); a.bitwise_xor_(b)
"""
INEXACT = """
    a.softmax(d); a.log_softmax(d); (a / 8).tanh(); a.sigmoid(); F.gelu(a); F.silu(a); a.mean(d)
    a.logsumexp(d); (a.abs() + 1).log(); (a.abs() + 1).rsqrt(); a / (b.abs() + 1)
    F.mse_loss(a, b.expand_as(a)); a.sin()
"""
CUTS = "sync(); a.cpu(); a.sum().item(); a.flatten().nonzero()"


def _choices(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


class Step(NamedTuple):
    kind: str
    code: object  # An expression, or a view's function.
    a: int
    b: int
    values: dict


class Program(NamedTuple):
    inputs: list
    steps: list
    is_traced: bool

    def run(self, inputs):
        """Every tensor that it made, and the gradients of its inputs."""
        device = inputs[0].device
        leaves = [x.detach().requires_grad_(x.is_floating_point() and not self.is_traced) for x in inputs]
        tensors = [x.clone() for x in leaves]
        for kind, code, a, b, values in self.steps:
            if kind == "view":
                tensors.append(code(tensors[a]))
                continue
            names = {
                "a": tensors[a],
                "b": tensors[b],
                **values,
                "i": torch.tensor(values["i"], device=device),
            }
            sync = _sync if device.type == "xla" else int
            result = eval(code, {"torch": torch, "F": F, "sync": sync, **names})
            if kind in ("exact", "inexact"):
                tensors.append(result.clone(memory_format=torch.contiguous_format))
        losses = [(x * weight).sum() for weight, x in enumerate(tensors[-3:], 1) if x.requires_grad]
        if losses:
            sum(loss.float() for loss in losses).backward()
        return [x.detach() for x in tensors], [x.grad for x in leaves if x.grad is not None]

    def __str__(self):
        inputs = [f"{x.dtype} {tuple(x.shape)}" for x in self.inputs]
        return "\n".join(
            [f"traced={self.is_traced} {inputs}", *(" ".join(map(str, step)) for step in self.steps)]
        )


def _is_exact(x):
    x = x.double()
    return x.numel() < 2000 and bool(((x * 4).frac() == 0).all() and (x.abs() <= LARGEST).all())


def _is_defined(kind, code, a, b, dtype):
    """PyTorch leaves writes that overlap, and casts that overflow, to chance."""
    takes_b = bool(re.search(r"\bb\b", code))
    if kind == "write" and (overlaps(a) or (takes_b and a.untyped_storage() is b.untyped_storage())):
        return False
    is_mixed = (code == "a @ b" and a.dtype != b.dtype) or ("einsum" in code and a.dtype == torch.bool)
    if is_mixed and not a.numel() * b.numel():  # The CPU's matmul does not check empty matrices' types.
        return False
    if a.dtype == torch.bool and code in ("a.sigmoid()", "a.sin()"):  # torch-xla refuses these.
        return False
    if code == "a.logsumexp(d)" and not a.is_floating_point():
        return False
    if "a > 0, n" in code and not a.dim():  # Such an index is read as a Python bool, which a trace freezes.
        return False
    if kind == "write":
        source, dtype = b if takes_b else a, a.dtype
    else:
        source, dtype = a, b.dtype if "type_as" in code else dtype if re.search(r"\bt\b", code) else None
    is_narrowed = source.is_floating_point() and dtype in (torch.uint8, torch.int8)
    return not is_narrowed or bool(((source >= 0) & (source < 128)).all())


def _step(rng, tensors, is_last, is_traced):
    a, b = (rng.choice([len(tensors) - 1, rng.randrange(len(tensors))]) for _ in range(2))
    x, kind = tensors[a], rng.choices(["view", "exact", "write", "cut"], [3, 5, 3, 0 if is_traced else 1])[0]
    if kind == "view":
        view = rng.choice(VIEWS)
        is_part = not x.is_contiguous() or x.nbytes < x.untyped_storage().nbytes()
        return Step(kind, view(rng, x), a, a, {"leaves_its_base": view.__name__ == "_as_strided" and is_part})
    kind = "inexact" if is_last and x.is_floating_point() else kind
    code = rng.choice(
        _choices(
            {"exact": rng.choice([UNARY, BINARY]), "write": WRITES, "cut": CUTS, "inexact": INEXACT}[kind]
        )
    )
    d = any_dim(rng, x) if x.dim() else 0
    indices = [rng.randrange(x.shape[d] if x.dim() else 1) for _ in range(rng.randint(1, 3))]
    values = {
        "d": d,
        "i": indices,
        "n": rng.choice([0, 1, -1, 2, 3, 0.5, -1.5, 1.0, True]),
        "t": rng.choice(DTYPES),
    }
    if not _is_defined(kind, code, x, tensors[b], values["t"]):
        raise ValueError("undefined")
    return Step(kind, code, a, b, values)


def _sync():
    importlib.import_module("torch_xla").sync()  # The native stack has no such package.


def generate(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
    shapes = [
        shape,
        *([rng.choice([n, n, 1]) for n in shape[rng.randint(0, len(shape)) :]] for _ in range(2)),
    ]
    inputs = [torch.randint(-4, 6, each, generator=generator).to(rng.choice(DTYPES)) for each in shapes]
    inputs = [x % 7 if x.dtype == torch.uint8 else x for x in inputs]
    program = Program(inputs, [], is_traced=rng.random() < 0.25)
    tensors, _ = program.run(inputs)
    while len(program.steps) < STEPS:
        try:
            step = _step(rng, tensors, len(program.steps) == STEPS - 1, program.is_traced)
            longer = program._replace(steps=[*program.steps, step])
            made, gradients = longer.run(inputs)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            continue
        if step.kind == "inexact" or all(map(_is_exact, made + gradients)):
            program, tensors = longer, made
    return program


def check(seed, device="xla"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = generate(seed)
        expected, gradients = program.run(program.inputs)
        if device != "xla":
            actual = program.run([x.to(device) for x in program.inputs])
        elif program.is_traced:
            example = tuple(map(torch.zeros_like, program.inputs))
            traced = torch_neuronx.trace(lambda *x: tuple(program.run(x)[0]), example)
            actual = list(traced(*program.inputs)), []
        else:
            actual = program.run([x.to("xla") for x in program.inputs])
            _sync()
    if any(step.values.get("leaves_its_base") for step in program.steps):
        actual, gradients = (actual[0], []), []  # Autograd defines no gradient for what lies outside a view.
    is_narrow = any(x.dtype in (torch.bfloat16, torch.float16) for x in expected)
    exact = len(expected) - (program.steps[-1].kind == "inexact")
    for number, (ours, theirs) in enumerate(zip(actual[0] + actual[1], expected + gradients, strict=True)):
        tolerance = 0 if number < exact else 4e-2 if is_narrow else 1e-4
        largest = max([1, *(x.abs().max().item() for x in [theirs, *gradients] if tolerance and x.numel())])
        torch.testing.assert_close(
            ours.cpu(), theirs, rtol=tolerance, atol=tolerance * largest, equal_nan=True,
            msg=lambda text, number=number: f"{program}\ntensor {number}: {text}",
        )  # fmt: skip


if __name__ == "__main__":
    os.environ["NEURON_CC_FLAGS"] = "--auto-cast=none --log_level=ERROR --no_cache"
    os.environ["NEURON_RT_NUM_CORES"] = "1"
    # Most of the time would go on optimising code that runs once.
    xla._OPTIONS |= {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}
    failed = []
    gc.freeze()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check(seed)
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {type(error).__name__}: {error}\n", flush=True)
    print(f"{len(failed)} of {int(sys.argv[2]) - int(sys.argv[1])} differ: {failed}")
    sys.exit(bool(failed))
