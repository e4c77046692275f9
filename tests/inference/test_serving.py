"""Whole deployments: a decoder with its cache on the device, a web server, and a TorchServe handler."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
import torch
import transformers
from torch import nn

from inference.support import EXACT, WAIT_SECONDS, close, loaded, run_python, saved, traced
from localneuron.simulations import current_simulation
from torch_neuronx import move_trace_to_device, trace

LENGTH, VOCABULARY = 16, 50


class CachedDecoder(nn.Module):
    """One step of GPT-2, whose keys and values are parameters of a fixed length."""

    def __init__(self, gpt2):
        super().__init__()
        self.gpt2, config = gpt2, gpt2.config
        self.shape = config.n_head, LENGTH, config.n_embd // config.n_head
        self.cache = nn.ParameterList(
            nn.Parameter(torch.zeros(self.shape), requires_grad=False) for _ in range(2 * config.n_layer)
        )

    def forward(self, token, position):
        body, (heads, _, width), updated = self.gpt2.transformer, self.shape, []
        slots = torch.arange(LENGTH, device=token.device)
        hidden = body.wte(token) + body.wpe(position)
        for layer, block in enumerate(body.h):
            query, *new = block.attn.c_attn(block.ln_1(hidden)).view(3, heads, 1, width)
            old = self.cache[2 * layer], self.cache[2 * layer + 1]
            keys, values = (
                torch.where((slots == position)[:, None], *pair) for pair in zip(new, old, strict=True)
            )
            scores = (query @ keys.mT / width**0.5).masked_fill(slots > position, -1e9)
            hidden = hidden + block.attn.c_proj((scores.softmax(-1) @ values).view(1, -1))
            hidden = hidden + block.mlp(block.ln_2(hidden))
            updated += [keys, values]
        return self.gpt2.lm_head(body.ln_f(hidden)).argmax(-1), *updated


def test_a_decoder_with_an_aliased_cache_generates_the_cpus_tokens():
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": LENGTH, "vocab_size": VOCABULARY}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=None, eos_token_id=None)
    gpt2 = transformers.GPT2LMHeadModel(config).eval()
    decoder, example = CachedDecoder(gpt2), (torch.tensor([0]), torch.tensor([0]))
    aliases = {state: index for index, state in enumerate(decoder.cache, 1)}
    step = loaded(saved(traced(decoder, example, input_output_aliases=aliases)))
    move_trace_to_device(step, 0)
    for prompt in ([3, 14, 15], [9, 26]):
        expected = gpt2.generate(torch.tensor([prompt]), max_length=LENGTH, do_sample=False)[0].tolist()
        tokens = list(prompt)
        for position in range(LENGTH - 1):
            following = step(torch.tensor([tokens[position]]), torch.tensor([position]))[0]
            tokens += following.tolist() if position + 1 == len(tokens) else []
        assert tokens == expected
        assert len(set(expected[len(prompt) :])) > 2  # A model that repeats one token would test little.


@pytest.fixture
def bert(tmp_path, monkeypatch):
    """A classifier, saved for batches of two as bert.pt, and an inf2.xlarge to serve it on."""
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf2.xlarge")
    monkeypatch.delenv("NEURON_RT_NUM_CORES")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.BertConfig(**sizes, vocab_size=VOCABULARY, initializer_range=0.5)
    model, ids = (
        transformers.BertForSequenceClassification(config).eval(),
        torch.ones(2, LENGTH, dtype=torch.long),
    )
    flags = f"{EXACT} --target inf2"
    trace(model, (ids, ids.clone()), compiler_args=flags, cpu_backend=True).save(tmp_path / "bert.pt")
    return model


APPLICATION = """
import json, os, pathlib, torch, torch_neuronx

model = torch.jit.load("bert.pt")
pathlib.Path(f"{os.getpid()}.ready").touch()

def application(request, respond):
    ids = torch.tensor(json.loads(request["wsgi.input"].read()))
    answer = json.dumps([os.getpid(), model(ids, (ids > 0).long())["logits"].tolist()]).encode()
    respond("200 OK", [("Content-Length", str(len(answer)))])
    return [answer]
"""


def wait_for(condition):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.fixture
def gunicorn(tmp_path):
    (tmp_path / "service.py").write_text(APPLICATION)
    started = []

    def start(workers):
        log = tmp_path / f"server{len(started)}.log"
        with socket.create_server(("127.0.0.1", 0), backlog=64) as listener, log.open("w") as stream:
            options = (
                f"--bind fd://{listener.fileno()} --workers {workers} --threads 4 --timeout {WAIT_SECONDS}"
            )
            server = subprocess.Popen(
                [sys.executable, "-m", "gunicorn", *options.split(), "service:application"],
                cwd=tmp_path,
                env={
                    **os.environ,
                    "NEURON_RT_NUM_CORES": "1",
                    "HOME": str(tmp_path),
                    "XDG_RUNTIME_DIR": str(tmp_path),
                },
                pass_fds=[listener.fileno()],
                stderr=stream,
                start_new_session=True,
            )
            started.append(server)
            return server, listener.getsockname()[1], log

    yield start
    for server in started:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.mark.exhaustive
def test_two_web_workers_share_the_instance_and_a_third_is_refused(bert, gunicorn, tmp_path, monkeypatch):
    server, port, log = gunicorn(workers=2)
    wait_for(lambda: len(list(tmp_path.glob("*.ready"))) == 2 or server.poll() is not None)
    workers = [int(path.stem) for path in tmp_path.glob("*.ready")]
    assert len(workers) == 2, log.read_text()

    def ask(ids):
        connection = HTTPConnection("127.0.0.1", port, timeout=WAIT_SECONDS)
        try:
            connection.request("POST", "/", json.dumps(ids.tolist()))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    served = set()
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            requests = torch.randint(1, VOCABULARY, (100, 2, LENGTH))
            requests[::2, :, -5:] = 0
            pids, answers = zip(*pool.map(ask, requests), strict=True)
            ids = requests.flatten(0, 1)
            expected = bert(ids, (ids > 0).long()).logits.view(100, 2, 2)
            torch.testing.assert_close(torch.tensor(answers), expected, rtol=1e-3, atol=1e-3)
            served.update(pids)
            if len(served) == 2:
                break
    assert served == set(workers)

    third, _, log = gunicorn(workers=1)
    assert third.wait(WAIT_SECONDS) != 0
    assert "NeuronCore(s) not available - Requested:1 Available:0" in log.read_text()
    assert all(f"PID {pid} " in log.read_text() for pid in workers)

    server.send_signal(signal.SIGSTOP)  # Or it would start another worker, which would take the core.
    table = current_simulation().core_table
    [freed] = [core for core in range(2) if table.holder(core) == workers[0]]
    os.kill(workers[0], signal.SIGKILL)
    wait_for(lambda: table.holder(freed) is None)
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "1")
    model = torch.jit.load(tmp_path / "bert.pt")
    assert [core.id for core in current_simulation().cores.held] == [freed]
    assert model(ids[:2], ids[:2].clamp(max=1))["logits"].shape == (2, 2)


HANDLER = """
import json, os, sys, types, torch, torch_neuronx
from localneuron.simulations import current_simulation

os.environ["NEURON_RT_NUM_CORES"] = "1"  # After the import, as handlers do.

class Handler:
    def initialize(self, context):
        name = context.manifest["model"]["serializedFile"]
        self.model = torch.jit.load(os.path.join(context.system_properties["model_dir"], name))
        self.model.to("cpu")
        self.model.eval()

    def handle(self, rows):
        ids = torch.tensor([json.loads(row["body"].decode()) for row in rows])
        pad = torch.nn.ConstantPad1d((0, 0, 0, 2 - len(rows)), value=0)
        return self.model(pad(ids), pad(torch.ones_like(ids)))["logits"][: len(rows)].tolist()

handler = Handler()
manifest, properties = {"model": {"serializedFile": "bert.pt"}}, {"model_dir": sys.argv[1]}
handler.initialize(types.SimpleNamespace(manifest=manifest, system_properties=properties))
print(json.dumps([len(current_simulation().cores.held), handler.handle([{"body": sys.argv[2].encode()}])]))
"""


def test_a_torchserve_handler_takes_one_core_and_pads_a_partial_batch(bert, tmp_path):
    ids = torch.randint(VOCABULARY, (1, LENGTH))
    count, logits = json.loads(run_python(HANDLER, tmp_path, ids[0].tolist()))
    assert count == 1
    close(torch.tensor(logits), bert(ids).logits)
