"""A dry run or a trial run changes none of the user's files, and its script cannot tell."""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from saving.savers import save_nxd
from support import command, python

JOB = Path(__file__).with_name("job.py")
DRY = ["localneuron", "check", "--dry", "--", sys.executable]
TRIAL = ["neuron_parallel_compile", "--command=collect", sys.executable]
OLD = """xm.pt xser.pt torch.pt model.safetensors traced.pt tokenizer.json arrays.npz raw.bin state.json
history.csv"""


def contents(folder):
    def of(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {str(path.relative_to(folder)): (of(path), path.lstat().st_mode) for path in folder.rglob("*")}


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("real")


@pytest.mark.parametrize(
    "words",
    [DRY, *(pytest.param(words, marks=pytest.mark.exhaustive) for words in (TRIAL, ["python"]))],
    ids=["dry", "trial", "variable"],
)
def test_every_saver_is_skipped_and_named(alone, tmp_path, monkeypatch, words):
    fill(
        tmp_path,
        [*(f"old/{name}" for name in OLD.split()), "step_1/a/b", "best/a", "best/b", "child.pt", "shell.pt"],
    )
    (tmp_path / "latest").symlink_to("step_1")
    save_nxd(tmp_path / "old/nxd", 1, "step_1")
    shutil.copytree(tmp_path / "old/nxd", tmp_path / "unlocked")  # This process has its newest one in use.
    shutil.rmtree(tmp_path / "old/nxd")
    (tmp_path / "unlocked").rename(tmp_path / "old/nxd")
    before = contents(tmp_path)
    monkeypatch.delenv("NXD_CPU_MODE")
    variables = {"NEURON_EXTRACT_GRAPHS_ONLY": "1"} if words == ["python"] else {}
    result = command(*words, JOB, cwd=tmp_path, **variables)
    output, after = result.stdout + result.stderr, contents(tmp_path)
    assert "ran to its end" in output, output
    assert after.pop("prepared.txt") and after.pop("progress.txt")[0].endswith(b"trained\n")
    assert after == before
    for line in ("not replaced: old/model.safetensors", "not deleted: step_1", "not written: "):
        assert line in output


def test_a_trial_run_covers_a_shell_script_and_programs_without_neuron(tmp_path):
    fill(tmp_path, ["out/model.pt"])
    before = contents(tmp_path)
    save = "import os; assert not os.listdir('out'); open('out/model.pt', 'w').write('zeros')"
    script = f'rm -rf out && mkdir -p out && {sys.executable} -c "{save}" && cp out/model.pt out/best.pt'
    result = command(*TRIAL[:2], "sh", "-c", script, cwd=tmp_path)
    assert result.returncode == 0 and "not replaced: out/model.pt" in result.stdout, result.stdout
    assert contents(tmp_path) == before


OPERATIONS = """
import os, random, shutil, sys
from pathlib import Path

def run(seed):
    draw, log = random.Random(seed), []
    def name():
        return "/".join(draw.choices("ab", k=draw.randint(1, 3)))
    for step in range(40):
        a, b = name(), name()
        kind = draw.randrange(11)
        try:
            [
                lambda: Path(a).write_text(str(step)), lambda: open(a, "ab", 0).write(b"+"),
                lambda: os.mkdir(a),
                lambda: os.remove(a), lambda: os.rmdir(a), lambda: os.replace(a, b), lambda: shutil.rmtree(a),
                lambda: os.makedirs(a), lambda: os.symlink(os.path.abspath("/".join(b[::2].upper())), a),
                lambda: shutil.copyfile(a, b), lambda: open(a, "x").close(),
            ][kind]()
            failed = False
        except OSError:
            failed = True
        tree = [(str(p), p.is_symlink(), p.is_file() and p.read_text()) for p in sorted(Path().rglob("*"))]
        log.append((kind, a, b, failed, tree))
    return log

for seed in sorted(os.listdir(top := os.getcwd())):
    os.chdir(os.path.join(top, seed))
    print(*run(seed), sep="\\n")
"""


def test_random_file_operations_look_as_they_do_on_the_real_file_system(tmp_path, scale):
    for seed in range(4 * scale):
        fill(
            tmp_path / "dry" / str(seed), random.Random(seed).choice([["a/a/a", "a/b", "b"], ["a", "b/b/a"]])
        )
    real, before = shutil.copytree(tmp_path / "dry", tmp_path / "real"), contents(tmp_path / "dry")
    expected = python(OPERATIONS, cwd=real).splitlines()
    found = command(*TRIAL, "-c", OPERATIONS, cwd=tmp_path / "dry").stdout.splitlines()
    for ours, theirs in zip([line for line in found if line.startswith("(")], expected, strict=True):
        assert ours == theirs
    assert before.items() <= contents(tmp_path / "dry").items()


TRAINERS = """
import os, lightning, torch, transformers

sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, vocab_size=8, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
options = dict(max_steps=3, save_steps=1, save_total_limit=1, optim="adamw_torch", report_to=[])
trainer = transformers.Trainer(model, transformers.TrainingArguments("out", **options), train_dataset=rows)
trainer.train()
trainer.save_model()
assert [name for name in os.listdir("out") if name.startswith("checkpoint")] == ["checkpoint-3"]
transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-3")

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch[0]).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

batches = torch.utils.data.DataLoader([[torch.ones(1)]])
saving = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True, enable_version_counter=False)
lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saving]).fit(Module(), batches)
Module.load_from_checkpoint("out/last.ckpt")
print("ran to its end")
"""


@pytest.mark.exhaustive
def test_trainers_rotate_checkpoints_only_in_the_overlay(tmp_path):
    fill(
        tmp_path,
        ["out/checkpoint-1/model.safetensors", "out/checkpoint-0/a", "out/config.json", "out/last.ckpt"],
    )
    before = contents(tmp_path)
    result = command(*DRY, "-c", TRAINERS, cwd=tmp_path)
    assert "ran to its end" in result.stdout, result.stderr
    assert contents(tmp_path) == before
