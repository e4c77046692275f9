"""Write `profiles_N`, for a new format: python tests/golden/make_profiles.py tests/golden/profiles_N"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

import torch_neuronx
from localneuron.observe.profiles import ntff, trace
from localneuron.observe.profiles.profiler import Profiler
from localneuron.simulations import current_events, current_simulation

folder = Path(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
forward = eval(compile("lambda x: model(x)", "model.py", "eval"))  # So that no line names this machine.
traced = torch_neuronx.trace(forward, x := torch.ones(3, 4))
session = current_events().observer(Profiler).start(current_simulation().instance, folder.parent)
for _ in range(3):
    traced(x)
current_events().observer(Profiler).stop(session)
session.folder.rename(folder)
(path,) = folder.glob("*.ntff")
ntff.write(path, replace(ntff.read(path), rank=0))
events = folder / trace.EVENTS
events.write_bytes(events.read_bytes()[:400])  # The rest is room for more.
