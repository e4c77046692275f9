"""Write cache entries and snapshots: `python tests/golden/make_cached.py FOLDER`.

The committed files stand for what users have on disk, so they are never written again. A new format gets a
new folder beside them.
"""

import os
import sys
from pathlib import Path

SCRIPT = """
import contextlib, os, torch, torch_xla, libneuronxla

libneuronxla.register_hlo_snapshot_callback(lambda *_: "inputs outputs")
weights = torch.tensor([[1.0, 2], [3, 1.001]]).to("xla")
weights += weights @ weights
torch_xla.sync()
with contextlib.suppress(RuntimeError):
    weights.sort().values.cpu()
os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"
(weights * weights).cpu()
"""

if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    os.environ["NEURON_COMPILE_CACHE_URL"] = str(folder / "cache")
    os.environ["XLA_FLAGS"] = f"--xla_dump_hlo_snapshots --xla_dump_to={folder / 'snapshots'}"
    exec(compile(SCRIPT, "train.py", "exec"))  # So that the files name no folder of this machine.
