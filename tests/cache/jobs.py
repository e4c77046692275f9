"""Small jobs for the cache to serve."""

import subprocess
import sys
import textwrap

import torch

import torch_xla  # noqa: F401


def triple(size=3):
    assert (torch.arange(float(size)).to("xla") * 3).cpu().tolist() == [3.0 * i for i in range(size)]


def refused():
    torch.ones(3).to("xla").sort().values.cpu()


def module(size):
    """StableHLO that squares a vector. Compiling it needs no PyTorch, and so a process starts quickly."""
    vector = f"tensor<{size}xf32>"
    body = f"%y = stablehlo.multiply %x, %x : {vector} return %y : {vector}"
    return f"func.func @main(%x: {vector}) -> {vector} {{ {body} }}".encode()


_COMPILER = """
import hashlib, logging, sys, libneuronxla

def pause(record):
    if record.getMessage().startswith("Call compiler"):
        print("compiling", flush=True)
        sys.stdin.readline()
    return True

logging.getLogger("NEURON_CC_WRAPPER").addFilter(pause)
{setup}
for module in {modules!r}:
    print(hashlib.sha256(libneuronxla.neuron_xla_compile(module, [], "stablehlo")).hexdigest())
"""


def compiler(*sizes, setup=""):
    """A process that compiles `module(size)`s. On a miss it prints a line, and waits for its input to end."""
    code = _COMPILER.format(modules=[module(size) for size in sizes], setup=textwrap.dedent(setup))
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def entries(cache):
    return sorted(cache.glob("neuronxcc-*/MODULE_*"))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# Three steps of AdamW, with what they compiled and their losses on the last line.
TRAINING = """
import json, logging, os, sys
os.environ.update(word.split("=", 1) for word in sys.argv[1:])
import torch, torch_xla.core.xla_model as xm
from localneuron.simulations import current_events
from localneuron import events

builds = []
logging.getLogger("localneuron.host").setLevel("DEBUG")
logging.getLogger("localneuron.host").addFilter(builds.append)
seen = []
current_events().subscribe(seen.append)
torch.manual_seed(0)
device, losses = xm.xla_device(), []
model = torch.nn.Linear(6, 4, bias=False).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
for step in range(3):
    inputs, labels = torch.randn(5, 6).to(device), torch.randint(4, (5,)).to(device)
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    xm.mark_step()
    losses.append(loss.item())
lookups = [event for event in seen if isinstance(event, events.CacheLookup)]
print(json.dumps({
    "losses": losses,
    "hits": sum(event.is_hit for event in lookups),
    "misses": [event.reason for event in lookups if not event.is_hit],
    "builds": len(builds),
    "is_trial": os.getenv("NEURON_PARALLEL_COMPILE") == os.getenv("NEURON_EXTRACT_GRAPHS_ONLY") == "1",
}))
"""
