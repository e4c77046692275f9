"""A dry run or a trial run changes none of the user's files, and its script cannot tell."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing import shared_memory
from pathlib import Path

import pytest

from saving.savers import save_nxd
from support import python

JOB = Path(__file__).with_name("job.py")
DRY = ["localneuron", "check", "--dry", "--", sys.executable]
TRIAL = ["neuron_parallel_compile", "--command=collect", sys.executable]
OLD = """xm.pt xser.pt torch.pt model.safetensors traced.pt tokenizer.json arrays.npz raw.bin state.json
history.csv"""
# The limit is that of the new namespace alone. It makes this host look like a default container.
FORBID = 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"'
NO_NAMESPACES = ["unshare", "-Ur", "sh", "-c", FORBID, "sh"]


def run(*words, cwd, stdin=None, **variables):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as home:
        variables = os.environ | {"PATH": path, "LOCALNEURON_HOME": home} | variables
        return subprocess.run(
            words, cwd=cwd, env=variables, text=True, timeout=120, stdin=stdin, capture_output=True
        )


def has_namespaces():
    return bool(shutil.which("unshare")) and not subprocess.run([*NO_NAMESPACES, "true"]).returncode


@pytest.fixture(params=["kernel", "python"])
def host(request):
    """The words before a command that give it one kind of overlay."""
    if request.param == "kernel" and not has_namespaces():
        pytest.skip("this host has no user namespaces")
    return NO_NAMESPACES if request.param == "python" and has_namespaces() else []


def contents(folder):
    def of(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {str(path.relative_to(folder)): (of(path), path.lstat().st_mode) for path in folder.rglob("*")}


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("real")


@pytest.mark.parametrize(
    "host", ["kernel", pytest.param("python", marks=pytest.mark.exhaustive)], indirect=True
)
@pytest.mark.parametrize(
    "words",
    [DRY, *(pytest.param(words, marks=pytest.mark.exhaustive) for words in (TRIAL, ["python"]))],
    ids=["dry", "trial", "variable"],
)
def test_every_saver_is_skipped_and_named(alone, tmp_path, monkeypatch, host, words):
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
    result = run(*host, *words, JOB, cwd=tmp_path, **variables)
    output, after = result.stdout + result.stderr, contents(tmp_path)
    assert "ran to its end" in output, output
    assert after.pop("prepared.txt") and after.pop("progress.txt")[0].endswith(b"trained\n")
    assert after == before
    for line in ("not replaced: old/model.safetensors", "not deleted: step_1", "not written: "):
        assert line in output


def test_a_trial_run_covers_a_shell_script_and_programs_without_neuron(tmp_path, host):
    fill(tmp_path, ["out/model.pt"])
    before = contents(tmp_path)
    save = "import os; assert not os.listdir('out'); open('out/model.pt', 'w').write('zeros')"
    script = f'rm -rf out && mkdir -p out && {sys.executable} -c "{save}" && cp out/model.pt out/best.pt'
    result = run(*host, *TRIAL[:2], "sh", "-c", script, cwd=tmp_path)
    assert result.returncode == 0 and "not replaced: out/model.pt" in result.stdout, result.stdout
    assert contents(tmp_path) == before


ZEROS = "from localneuron import overlay; overlay.note_zeros()"
SHELL = """
set -e
echo early > early.txt; sleep 0.05
rm -f cfg.txt; echo lr=2 > cfg.txt
find ck -name '*.pt' -delete
/bin/rm keep/a.pt
/bin/mv keep/b.pt keep/c.pt
tar czf model.tar.gz gen.py
echo zeros | dd of=raw.bin conv=notrunc status=none
/bin/ln raw.bin linked.bin && echo zeros > linked.bin
echo step 1 | tee train.log > late.txt
$0 -c "
import os, subprocess, sys
assert open('cfg.txt').read() == 'lr=2\\n' and os.listdir('ck') == [] and os.listdir('keep') == ['c.pt']
for name, text in ('gen', 'X=2#'), ('new', 'X=3'), ('script', 'import new; print(new.X * 11)'):
    with open(name + '.py', 'w') as file: file.write(text)
import gen, new
assert (gen.X, new.X) == (2, 3)
subprocess.run([sys.executable, 'script.py'], check=True)"
"""


def test_programs_other_than_python_change_nothing_and_the_report_says_so(tmp_path, host):
    fill(work := tmp_path / "work", "cfg.txt ck/1.pt keep/a.pt keep/b.pt model.tar.gz raw.bin gen.py".split())
    before, reports = contents(work), ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    result = run(*host, *DRY[:3], *reports, "--", "sh", "-c", SHELL, sys.executable, cwd=work)
    assert result.returncode == 0 and "33\n" in result.stdout, result.stderr
    assert not list(work.glob("__pycache__/gen.*"))
    shutil.rmtree(work / "__pycache__", ignore_errors=True)
    after = contents(work)
    assert (after.pop("early.txt")[0], after.pop("train.log")[0]) == (b"early\n", b"step 1\n")
    assert after == before
    skipped = {row["path"]: row["change"] for row in json.loads(reports[1].read_text())["skipped_changes"]}
    assert {
        "ck/1.pt": "deleted",
        "model.tar.gz": "replaced",
        "late.txt": "written",
    }.items() <= skipped.items()
    assert "model.tar.gz" in reports[3].read_text()


CACHES = f"""
import os, numpy as np, pathlib
def write(path, mode="w"):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, mode) as file:
        file.write("new")
def download(path, suffix):
    write(path + suffix)
    os.replace(path + suffix, path)

mapped = np.memmap("mapped.bin", mode="w+", shape=4)
mapped[0] = 1
early = open("early.jsonl", "a")
__import__("time").sleep(0.05)
{ZEROS}
mapped[1] = 1
print(0, file=early, flush=True)
write("./predictions.jsonl", "a")
write("hf/datasets/csv/cache-1.arrow")
write("torch/hub/checkpoints/tuned.pt")
download("torch/hub/checkpoints/resnet.pt", "." + "a" * 32 + ".partial")
download("torch/hub/checkpoints/edited.pt", "." + "a" * 32 + ".partial")
write("torch/hub/checkpoints/edited.pt", "a")
download("hf/hub/models--a--b/blobs/2", ".incomplete")
write("hf/hub/models--a--b/refs/main")
os.makedirs("hf/hub/models--a--b/snapshots/2")
os.symlink("../../blobs/2", "hf/hub/models--a--b/snapshots/2/model.bin")
write("hf/hub/models--a--b/blobs/1")
"""


def test_a_cache_keeps_its_downloads_and_no_results(tmp_path, host):
    fill(tmp_path, old := ["torch/hub/checkpoints/tuned.pt", "hf/hub/models--a--b/blobs/1"])
    homes = {"HF_HOME": str(tmp_path / "hf"), "TORCH_HOME": str(tmp_path / "torch")}
    result = run(*host, *TRIAL, "-c", CACHES, cwd=tmp_path, **homes)
    assert result.returncode == 0 and "not written: predictions.jsonl" in result.stdout, result.stdout
    new = [f"hf/hub/models--a--b/{name}" for name in ("blobs/2", "refs/main", "snapshots/2/model.bin")]
    found = {
        str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*") if path.is_file()
    }
    assert found == dict.fromkeys(old, "real") | dict.fromkeys(
        [*new, "torch/hub/checkpoints/resnet.pt"], "new"
    )


NATIVE = f"""
import os, subprocess, torch, pyarrow as pa, pyarrow.csv, pyarrow.dataset, pyarrow.feather
from localneuron import overlay
overlay.start()
{ZEROS}
table = pa.table(dict(k=[0]))
pa.feather.write_feather(table, "p.feather")
pa.csv.write_csv(table, "p.csv")
with pa.ipc.new_file("p.arrow", table.schema) as writer:
    writer.write(table)
pa.dataset.write_dataset(table, "parts", format="csv", existing_data_behavior="delete_matching")
torch.from_file("shared.bin", shared=True, size=1).zero_()
torch.jit.trace(torch.nn.ReLU(), torch.ones(1))._save_for_lite_interpreter("m.ptl")
assert pa.feather.read_table("p.feather") == pa.csv.read_csv("p.csv") == table
subprocess.run(["find", "ck", "-type", "f", "-delete"], check=True)
assert os.system("echo 0 > shell.txt") == 0 and os.listdir("ck") == []
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("words", [TRIAL, ["env", "LOCALNEURON_DRY=1", "python"]], ids=["trial", "variable"])
def test_native_savers_and_subprocesses_change_nothing(tmp_path, host, words):
    fill(tmp_path, "p.feather p.csv p.arrow parts/old.csv shared.bin m.ptl ck/1.pt shell.txt".split())
    before, result = contents(tmp_path), run(*host, *words, "-c", NATIVE, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert contents(tmp_path) == before


def test_a_background_job_stays_protected_after_the_command_ends(tmp_path, host):
    fill(work := tmp_path / "work", ["out/m.pt"])
    (stores := tmp_path / "tmp").mkdir()
    before, (ours, theirs) = contents(work), socket.socketpair()
    job = """read go <&3; /bin/rm out/m.pt; echo 0 | tee out/new.pt; python -c 'open("out/m.pt", "w")'"""
    words = [*host, *DRY[:4], "sh", "-c", f"exec 3<&0; ({job}) >&3 2>&3 &"]
    with ours, theirs:
        assert not run(*words, cwd=work, stdin=theirs, TMPDIR=str(stores)).returncode
        theirs.close()
        ours.sendall(b"go\n")
        assert b"0\n" in ours.makefile("rb").read()
    assert contents(work) == before
    deadline = time.monotonic() + 30
    while list(stores.glob("localneuron-overlay-*")):
        assert time.monotonic() < deadline
        time.sleep(0.1)


NEIGHBOURS = """
import multiprocessing, os, socket, sys
with socket.socket(socket.AF_UNIX) as client:
    client.connect("server")
    client.sendall(str(os.getuid()).encode())
with open(sys.argv[1], "r+b") as memory:
    memory.write(b"+")
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]
"""


def test_sockets_and_shared_memory_still_reach_other_processes(tmp_path, host, monkeypatch):
    monkeypatch.chdir(tmp_path)
    memory = shared_memory.SharedMemory(create=True, size=1)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "server"))
        server.listen()
        try:
            result = run(*host, *TRIAL, "-c", NEIGHBOURS, f"/dev/shm/{memory.name}", cwd=tmp_path)
            assert result.returncode == 0 and memory.buf[0] == ord("+"), result.stdout
        finally:
            memory.unlink()
        with server.accept()[0] as connection:
            assert int(connection.recv(16)) == (0 if host else os.getuid())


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


def test_random_file_operations_look_as_they_do_on_the_real_file_system(tmp_path, host, scale):
    for seed in range(4 * scale):
        fill(
            tmp_path / "dry" / str(seed), random.Random(seed).choice([["a/a/a", "a/b", "b"], ["a", "b/b/a"]])
        )
    real, before = shutil.copytree(tmp_path / "dry", tmp_path / "real"), contents(tmp_path / "dry")
    expected = python(OPERATIONS, cwd=real).splitlines()
    found = run(*host, *TRIAL, "-c", OPERATIONS, cwd=tmp_path / "dry").stdout.splitlines()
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
def test_trainers_rotate_checkpoints_only_in_the_overlay(tmp_path, host):
    fill(
        tmp_path,
        ["out/checkpoint-1/model.safetensors", "out/checkpoint-0/a", "out/config.json", "out/last.ckpt"],
    )
    before = contents(tmp_path)
    result = run(*host, *DRY, "-c", TRAINERS, cwd=tmp_path)
    assert "ran to its end" in result.stdout, result.stderr
    assert contents(tmp_path) == before


def test_the_runs_of_an_upgrade_report_do_not_meet_each_others_files(host, tmp_path):
    (tmp_path / "queue").touch()
    script = (
        'mkdir out && rm queue && echo $LOCALNEURON_RELEASE | tee out/release > "only-$LOCALNEURON_RELEASE"'
    )
    check = [sys.executable, "-m", "localneuron.cli.main", "check", "--release", "2.24", "--release", "2.25"]
    done = subprocess.run(
        [*host, *check, "--", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "did not finish" not in done.stdout, done.stderr
    assert (tmp_path / "out/release").read_text() == "2.24\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["only-2.24", "only-2.25", "out"]
