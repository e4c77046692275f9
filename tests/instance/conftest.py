import ast
import os
import select
import subprocess
import sys
import tempfile

import pytest

from localneuron.simulations import release_cores

WAIT_SECONDS = 60

SERVER = """
import os, sys
from localneuron.device import ledger
from localneuron.simulations import current_simulation
from localneuron.device.ledger import Category

def pool():
    return current_simulation().cores

def take():
    return [core.id for core in current_simulation().acquire_cores()]

kept = []
def book(size):
    kept.append(ledger.book(current_simulation().acquire_cores()[0], "tensor", {Category.TENSORS: size}))
    return "booked"

for line in sys.stdin:
    try:
        answer = eval(line)
    except RuntimeError as error:
        answer = str(error)
    print(repr(answer), flush=True)
"""


class Worker:
    """Another process on the instance. It evaluates expressions, and answers an error with its text."""

    def __init__(self, arguments, environment):
        self.process = subprocess.Popen(
            [sys.executable, "-c", "import os; exec(os.environ['SERVER'])", *arguments],
            env={**os.environ, "SERVER": SERVER, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.pid = self.process.pid

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def receive(self):
        assert select.select([self.process.stdout], [], [], WAIT_SECONDS)[0], "the worker did not answer"
        return ast.literal_eval(self.process.stdout.readline())

    def ask(self, expression):
        self.send(expression)
        return self.receive()

    def kill(self):
        self.process.kill()
        self.process.wait(WAIT_SECONDS)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A fresh inf2.xlarge, which has two cores of 16 GiB."""
    release_cores()
    monkeypatch.setenv("LOCALNEURON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf2.xlarge")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield tmp_path / "home"
    release_cores()


@pytest.fixture
def env(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def worker():
    started = []

    def start(*arguments, **environment):
        started.append(Worker(arguments, {name: str(value) for name, value in environment.items()}))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.process.stdin.close()
        each.process.stdout.close()
