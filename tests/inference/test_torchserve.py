"""A traced model behind the real TorchServe, deployed as the manual does it, with every port on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import torch

import torch_neuronx
from support import EXACT, command

pytest.importorskip("ts")
pytestmark = pytest.mark.skipif(not shutil.which("java"), reason="TorchServe needs Java")

BATCH, WORKERS = 3, 2

HANDLER = f"""
import json, os, torch, torch_neuronx
from ts.torch_handler.base_handler import BaseHandler

os.environ["NEURON_RT_NUM_CORES"] = "1"

class Handler(BaseHandler):
    def initialize(self, context):
        name = context.manifest["model"]["serializedFile"]
        self.model = torch.jit.load(os.path.join(context.system_properties["model_dir"], name))
        self.model.to("cpu").eval()

    def preprocess(self, rows):
        return torch.tensor([row["body"] for row in rows])

    def inference(self, x):
        return self.model(torch.nn.functional.pad(x, (0, 0, 0, {BATCH} - len(x))))[: len(x)]
"""

CONFIG = """
inference_address=http://127.0.0.1:{0}
management_address=http://127.0.0.1:{1}
metrics_address=http://127.0.0.1:{2}
grpc_inference_address=127.0.0.1
grpc_inference_port={3}
grpc_management_address=127.0.0.1
grpc_management_port={4}
initial_worker_port={5}
allowed_urls=file://.*
disable_system_metrics=true
number_of_gpu=0
vmargs=-Xmx256m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC
"""


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def script(entry, *arguments):
    module, function = entry.split(":")
    return [sys.executable, "-c", f"from {module} import {function}; {function}()", *arguments]


@contextmanager
def torchserve(folder, variables):
    """Yield a function that sends a request to one of the server's APIs, with that API's token."""
    ports = free_ports(6)
    (folder / "torchserve.config").write_text(CONFIG.format(*ports))
    options = "--start --foreground --ncs --enable-model-api --model-store . --ts-config torchserve.config"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(api, path, body=None, method=None):
        headers = {
            "Authorization": f"Bearer {json.loads((folder / 'key_file.json').read_text())[api]['key']}"
        }
        url = f"http://127.0.0.1:{ports[api == 'management']}/{path}"
        data = None if body is None else json.dumps(body).encode()
        headers |= {"Content-Type": "application/json"} if data else {}
        sent = urllib.request.Request(url, data, headers, method=method)
        with opener.open(sent, timeout=200) as response:
            return json.load(response)

    with open(folder / "log", "w") as log:
        environment = {**os.environ, **variables, "TMPDIR": str(folder), "TEMP": str(folder)}
        words = script("ts.model_server:start", *options.split())
        launcher = psutil.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            for _ in range(1000):
                with suppress(OSError, ValueError):
                    request("inference", "ping")
                    break
                assert launcher.poll() is None
                time.sleep(0.1)
            yield request
        finally:
            for process in [*launcher.children(recursive=True), launcher]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            launcher.wait()
            print((folder / "log").read_text()[-8000:])


def test_workers_take_a_core_each_and_give_eager_results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ts")  # The workers' sockets need a short path.
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4)).eval()
    rows = torch.randn(2 * BATCH + 1, 8)  # So some batch is partial.
    torch_neuronx.trace(model, rows[:BATCH], compiler_args=EXACT).save(folder / "model.pt")
    (folder / "handler.py").write_text(HANDLER)
    options = "--model-name mlp --version 1.0 --serialized-file model.pt --handler handler.py"
    archive = script("model_archiver.model_packaging:generate_model_archive", *options.split())
    subprocess.run(archive, cwd=folder, check=True)

    instance = {"LOCALNEURON_HOME": str(folder / "home"), "LOCALNEURON_INSTANCE": "inf2.xlarge"}
    with torchserve(folder, instance) as request:
        query = f"url=mlp.mar&batch_size={BATCH}&initial_workers={WORKERS}&max_batch_delay=100"
        request("management", f"models?{query}", method="POST")
        with ThreadPoolExecutor(len(rows)) as pool:
            answers = list(pool.map(lambda row: request("inference", "predictions/mlp", row.tolist()), rows))
        [description] = request("management", "models/mlp")
        [device] = json.loads(command("neuron-ls", "--json-output", **instance).stdout)

    torch.testing.assert_close(torch.tensor(answers), model(rows))
    workers = {worker["pid"] for worker in description["workers"] if worker["status"] == "READY"}
    assert len(workers) == WORKERS and {each["pid"] for each in device["neuron_processes"]} == workers
