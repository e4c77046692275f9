import os
import pty
import signal
import subprocess
import sys

import pytest

from localneuron.simulations import current_simulation

FRONT = """
import argparse, sys
from localneuron.cli import command, run
parser = argparse.ArgumentParser()
run.add_arguments(parser)
sys.exit(command.run_command(lambda: run.run(parser.parse_args())))
"""
RUN = [sys.executable, "-c", FRONT]


def python(script):
    return ["--", sys.executable, "-c", script]


def run(*arguments):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(("options", "count"), [([], 2), (["--instance", "inf2.24xlarge"], 12)])
def test_the_command_gets_a_private_instance_that_is_then_removed(options, count):
    current_simulation().acquire_cores()
    script = "from localneuron.simulations import current_simulation as now; "
    script += "print(len(now().acquire_cores()), now().instance.home)"
    found, home = run(*options, *python(script)).stdout.split()
    assert int(found) == count
    assert not os.path.exists(home)


def test_arguments_reach_no_shell():
    arguments = ["$(echo hi)", "two words", "--instance", "--", "*"]
    assert run(*python("import sys; print(sys.argv[1:])"), *arguments).stdout == f"{arguments}\n"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (python("raise SystemExit(7)"), 7),
        (python("import os; os.kill(os.getpid(), 9)"), 137),
        (["--", "no-such-command"], 127),
        (["--", os.devnull], 126),
        (["--"], 2),
        (["--instance", "trn9", "--", "true"], 2),
    ],
)
def test_exit_status(tmp_path, arguments, status):
    result = run(*arguments)
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert list(tmp_path.glob("localneuron-run-*")) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command(tmp_path, number):
    script = f"""
import signal, sys, time
signal.signal({number}, lambda *_: sys.exit(42))
print(flush=True)
time.sleep(60)
"""
    with subprocess.Popen([*RUN, *python(script)], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 42
    assert list(tmp_path.glob("localneuron-run-*")) == []


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    script = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(flush=True)
signal.sigtimedwait([signal.SIGINT], 60) or sys.exit(1)
sys.exit(2 if signal.sigtimedwait([signal.SIGINT], 0.5) else 42)
"""
    keyboard, terminal = pty.openpty()
    front = [sys.executable, "-c", "import os; os.login_tty(0)" + FRONT]
    with subprocess.Popen([*front, *python(script)], stdin=terminal) as process:
        os.close(terminal)
        os.read(keyboard, 100)
        os.write(keyboard, b"\x03")
        assert process.wait(60) == 42
    os.close(keyboard)
