"""PASS, FAIL and UNKNOWN, for commands that load no framework."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from localneuron import masking
from localneuron.device import core_table
from localneuron.network import LOOPBACK, reserved_port
from support import command, python

NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
PRELUDE = """
import multiprocessing, subprocess, sys, unittest
from localneuron.errors import *
def fail(kind): raise kind("No", cause="a test says so")
def in_worker(*args): (worker := multiprocessing.Process(target=fail, args=args)).start(); worker.join()
def catch(kind):
    try: fail(kind)
    except Exception: pass
class Test(unittest.TestCase):
    def test_it(self): self.assertRaises(DeviceError, fail, DeviceError)
"""


def checked(folder, *arguments):
    result = command("localneuron", "check", "--json", "report.json", *arguments, cwd=folder)
    return result, json.loads((folder / "report.json").read_text())


def test_a_refusal_fails_the_check_if_it_ended_any_process_thread_or_task(tmp_path):
    result, report = checked(tmp_path, "--", sys.executable, Path(__file__).with_name("endings.py"))
    assert (result.returncode, report["command_status"], report["outcome"]) == (1, 0, "FAIL")
    severities = {finding["title"]: finding["severity"] for finding in report["findings"]}
    causes = {finding["title"]: finding["cause"] for finding in report["findings"]}
    # The program never uses the device, so each refusal that it catches is still the end of its work.
    assert set(severities.values()) == {"error"}
    assert all(title.startswith("caught") == ("caught this error" in causes[title]) for title in causes)
    assert len(severities) == 24 and "Exception ignored" not in result.stderr


@pytest.mark.parametrize(
    ("code", "options", "status", "verdict"),
    [
        ("catch(DeviceError)", "", 1, "refused"),
        (
            "import localneuron.simulations as s; del s.releases.selected; s.current_simulation()",
            "",
            3,
            "stopped",
        ),
        ("unittest.main(argv=[''], exit=False)", "", 0, "warnings"),
        ("unittest.main(argv=[''], exit=False)", "--fail-on refused", 1, "flagged"),
        ("fail(NotBuiltError)", "", 3, "stopped"),
        ("catch(NotBuiltError)", "", 3, "stopped"),
        ("catch(NotBuiltError); fail(DeviceError)", "", 1, "refused"),
        ("in_worker(HostError); exit(7)", "", 7, "stopped"),
        ("in_worker(NotBuiltError); fail(DeviceError)", "", 3, "stopped"),  # A rank that lost its peer.
        ("in_worker(KeyError)", "", 3, "unfinished"),
        ("subprocess.run([sys.argv[1] + 'x-cc', 'compile', '--no-such-flag'])", "", 1, "refused"),
        ("pass", "--max-drift 1%", 3, "unmeasured"),
        ("pass", "--max-graphs 0", 0, "idle"),
        (
            "subprocess.run([sys.executable, '-c', 'import jaxlib._jax, time; time.sleep(1)'], env={})",
            "",
            3,
            "unwatched",
        ),
    ],
)
def test_each_ending_has_its_verdict_and_status(tmp_path, code, options, status, verdict):
    program = sys.executable, "-c", PRELUDE + code, Path(sys.executable).with_name("neuron")
    result, report = checked(tmp_path, *options.split(), "--", *program)
    assert (result.returncode, report["verdict"]) == (status, verdict), result.stdout + result.stderr
    assert (status == 3) <= ("localneuron check: UNKNOWN." in result.stdout)


def test_no_report_holds_a_secret(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys\n"
        "from localneuron.errors import warn\n"
        "warn('Odd', cause=str(dict(token='hidden_1').keys()))\n"
        "raise KeyError(f'{sys.argv[2]} {os.environ[\"HF_TOKEN\"]}')\n"
    )
    files = "--html", "report.html", "--sarif", "report.sarif", "--baseline", "old.json", "--update-baseline"
    program = "env", "HF_TOKEN=hidden_2", sys.executable, "job.py", "--api-key", "hidden_3", "--max_tokens", 5
    result, report = checked(tmp_path, *files, "--github", "--", *program)
    assert report["command"][-4:] == ["--api-key", "...", "--max_tokens", "5"]
    assert (report["findings"][0]["cause"], len(report["accepted"])) == ("KeyError: '... ...'", 1)
    texts = [path.read_text() for path in tmp_path.iterdir() if path.name != "job.py"]
    assert len(texts) == 4 and "hidden_" not in "".join([*texts, result.stdout])


@pytest.mark.parametrize(
    "line",
    [
        'model = load("gpt2", token="{}")',
        "os.environ['WANDB_API_KEY'] = '{}'",
        'headers = {{"x-api-key": "{}"}}',
        'password: str = "{}"',
        'token = os.getenv("HF_TOKEN", "{}")',
        'run(["train", "--hub_token", "{}"])',
        'os.system("train --secret {} --fast")',
        'get("https://{}@example.com/a")',
        'get("https://example.com/a?b=1&access_token={}&c=2")',
        'header = "Bearer {}"',
    ],
)
def test_a_secret_in_source_is_masked(line):
    assert masking.mask_code(line.format("me.abc123xyz")) == line.format("...")


def test_what_is_no_secret_is_kept():
    for line in (
        "key = self.k_proj(x)",
        "attend(query=q, key=k)",
        'raise KeyError("id")',
        "f(max_tokens='5')",
    ):
        assert masking.mask_code(line) == line
    words = ["sh", "-c", "DB_PASSWORD='a b' train --token=abc --tokenizer bert", "auth.api_key=a b"]
    masked = ["sh", "-c", "DB_PASSWORD='...' train --token=... --tokenizer bert", "auth.api_key=..."]
    assert masking.mask_command(words) == masked


def test_pytest_starts_under_warnings_as_errors_as_it_does_beside_the_wheel(tmp_path):
    """pytest marks each module of a plugin's wheel for rewriting, and warns if one is imported already."""
    marking = "pytest.register_assert_rewrite('localneuron_submodules', '_localneuron_tensorflow')"
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it(): {marking}")
    result = command(
        "pytest", "-W", "error", "-p", "localneuron.cli.pytest_plugin", cwd=tmp_path, **NO_PLUGINS
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(("rest", "legacy"), [("", "None"), ("def later(): import tensorflow.neuron", "1")])
def test_only_a_program_that_uses_neuron_gets_keras_2(tmp_path, monkeypatch, rest, legacy):
    (tmp_path / "tensorflow").mkdir()
    for name, code in {
        "tensorflow/__init__": "from . import python",
        "tensorflow/python": "",
        "tf_keras": "",
    }.items():
        (tmp_path / f"{name}.py").write_text(code)
    program = f"import os, tensorflow\nprint(os.environ.get('TF_USE_LEGACY_KERAS'))\n{rest}"
    monkeypatch.delenv("TF_USE_LEGACY_KERAS", raising=False)
    assert python(program, cwd=tmp_path).strip() == legacy


def test_the_tools_show_commands_and_logs_without_their_secrets(tmp_path):
    words = "sh", "-c", "echo; read line", "--token", "hidden_1"
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert core_table.describe(holder.pid).command == "sh -c echo; read line --token ..."
    (log := tmp_path / "log.txt").write_bytes(b"\xff HF_TOKEN=hidden_2 train\n")
    assert command("neuron-gatherinfo.py", "-o", tmp_path, "-s", log).returncode == 0
    assert (tmp_path / "neuron-gatherinfo/stdout/log.txt").read_bytes() == b"\xff HF_TOKEN=... train\n"


def test_a_frozen_branch_fails_only_once_a_call_would_take_the_other(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch_neuronx\n"
        "def steady(x): print(x.mean().item()); return x * 2 if x.abs().sum() > 0 else x\n"
        "def varying(x): return x * 2 if x.sum() > 0 else x - 5\n"
        "def guarded(x):\n    assert x.long().max().item() < 9\n    return x + 1\n"
        "for function in steady, guarded, varying:\n"
        "    torch_neuronx.trace(function, torch.ones(4))(-torch.ones(4))\n"
    )
    result, report = checked(tmp_path, "--", sys.executable, "job.py")
    errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert (result.returncode, [finding["kind"] for finding in errors]) == (1, ["wrong-result"])
    assert "def varying" in json.dumps(errors[0]["source"])


def test_a_rank_that_crashes_is_not_taken_for_a_refusal(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch_xla.core.xla_model as xm, torch_xla.runtime as xr\n"
        "xm.rendezvous('start')\n"
        "{0: 0}[xr.global_ordinal()]\n"
        "xm.rendezvous('end')\n"
    )
    with reserved_port() as port:
        options = f"--nproc_per_node 2 --master_addr {LOOPBACK} --master_port {port} --monitor-interval 3"
        _, report = checked(tmp_path, "--", "torchrun", *options.split(), "job.py")
    assert (report["outcome"], report["verdict"]) == ("FAIL", "crashed")
    assert any("after another rank had crashed" in finding["title"] for finding in report["findings"])
