"""`patches.PATCHES` must list exactly the functions of PyTorch that importing the SDK replaces."""

from support import command

PROGRAM = """
import pkgutil, sys, torch, torch.distributed, torch.optim, torch.utils.checkpoint

modules = [x for name, x in sys.modules.items() if name.partition(".")[0] == "torch"]
members = (x for module in modules for x in vars(module).values() if issubclass(type(x), type))
classes = [x for x in members if str(x.__module__).startswith("torch")]
owners = {id(x): x for x in modules + classes}

def functions():
    return {(key, name): x for key in owners for name, x in vars(owners[key]).items() if callable(x)}

before = functions()
import torch_neuronx, torch_xla.distributed.xla_backend, neuronx_distributed, neuronx_distributed_inference
import byteps.torch
from localneuron.frontends.torch.patches import PATCHES

changed = {place for place, x in functions().items() if before.get(place) is not x}
for patch in PATCHES:
    path, _, name = patch.rpartition(".")
    place = id(pkgutil.resolve_name(path)), name
    changed.remove(place) if place in changed else print("Listed, and not patched:", patch)
for key, name in changed:
    print("Patched, and not listed:", owners[key].__name__, name)
"""


def test_the_list_of_patches_is_complete():
    done = command("python", "-c", PROGRAM)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr[-2000:]
