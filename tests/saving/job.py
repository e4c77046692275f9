"""A training script that saves in every way, tidies up after itself, and reads back what it saved."""

import io
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import torch.distributed as dist

import neuronx_distributed as nxd
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend  # noqa: F401
import torch_xla.utils.serialization as xser

logging.basicConfig(filename="progress.txt", format="%(message)s")
Path("prepared.txt").write_text("from before any result")
early = open("opened_early.bin", "wb")  # noqa: SIM115
dist.init_process_group("xla", init_method="xla://")
nxd.parallel_state.initialize_model_parallel()
x = torch.ones(4).to("xla") * 3
state = {"w": x.cpu()}
logging.warning("trained")
with early:
    pickle.dump(state, early)

os.makedirs("new/step_2")
for folder in (Path("old"), Path("new/step_2")):
    xm.save({"w": x}, folder / "xm.pt")
    xser.save({"w": x}, folder / "xser.pt")
    torch.save(state, str(folder / "torch.pt"))
    safetensors.torch.save_file(state, folder / "model.safetensors")
    torch.jit.trace(torch.nn.Linear(4, 1), torch.ones(4)).save(str(folder / "traced.pt"))
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    np.savez(folder / "arrays.npz", w=state["w"])
    state["w"].numpy().tofile(folder / "raw.bin")
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        json.dump(state["w"].tolist(), file)
    shutil.move(file.name, folder / "state.json")
    with tempfile.NamedTemporaryFile(dir=folder), io.FileIO(folder / "raw.bin", "w") as raw:
        raw.write(b"raw")
    with open(folder / "history.csv", "ab") as file:
        file.write(b"+")
    nxd.save_checkpoint(folder / "nxd", "step_2", {"w": x}, user_content=2, num_kept_ckpts=1)

    loaded = {}
    assert nxd.load_checkpoint(folder / "nxd", model=loaded) == 2 and os.listdir(folder / "nxd") == ["step_2"]
    found = [
        loaded,
        torch.load(folder / "xm.pt"),
        xser.load(folder / "xser.pt"),
        np.load(folder / "arrays.npz"),
    ]
    found += [
        torch.load(folder / "torch.pt", mmap=True),
        safetensors.torch.load_file(folder / "model.safetensors"),
    ]
    assert all(each["w"].tolist() == json.loads((folder / "state.json").read_text()) for each in found)
    assert torch.jit.load(folder / "traced.pt")(torch.ones(4)).shape == (1,)
    assert tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab() == {}
assert Path("old/history.csv").read_text() == "real+"

shutil.rmtree("step_1")
os.rename("best", "second_best")
os.chmod("old/xm.pt", 0o600)
child = "import os, pathlib; os.remove('child.pt'); pathlib.Path('old/raw.bin').write_text('child')"
subprocess.run([sys.executable, "-c", child], check=True)
subprocess.run(
    "mv shell.pt moved.pt && rm -rf second_best/a && ln -sfn new/step_2 latest", shell=True, check=True
)
assert Path("old/raw.bin").read_text() == "child" and Path("latest/xm.pt").is_file()
assert os.listdir("second_best") == ["b"] and Path("moved.pt").read_text() == "real"
assert not {"step_1", "best", "child.pt", "shell.pt"} & {path.name for path in Path().glob("*")}
print("ran to its end")
