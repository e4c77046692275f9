"""optimum-neuron's traced models, its exporter's command line and its compile cache."""

import base64
import hashlib
import http.server
import json
import sys
import threading
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote, urlsplit

import pytest

PROGRAM = Path(__file__).parent / "programs" / "traced_models.py"
COMMIT = "0" * 40


class CacheRepository(http.server.BaseHTTPRequestHandler):
    """A Hub whose repositories are all the same one, which keeps what is uploaded to it."""

    files: ClassVar[dict[str, bytes]] = {}

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body), "X_Repo_Commit": COMMIT}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, folder = path.partition("/resolve/main/")[2], path.partition("/tree/main/")[2]
        listed = [
            {"type": "file", "path": file, "size": len(data), "oid": COMMIT}
            for file, data in self.files.items()
            if file.startswith(f"{folder}/")
        ]
        if name in self.files:
            self.answer(self.files[name], ETag=hashlib.sha256(self.files[name]).hexdigest())
        elif listed:
            self.answer(listed)
        elif path.startswith("/api/models/") and not folder:
            self.answer({"id": "some/cache", "sha": COMMIT, "siblings": []})
        else:
            self.answer(b"", 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [file | plain for file in json.loads(body)["files"]]})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        url = f"http://{self.headers['Host']}/some/cache/commit/{COMMIT}"
        return self.answer({"commitUrl": url, "commitOid": COMMIT})

    def log_message(self, *_):
        pass


@pytest.fixture
def client_environment(client_environment, tmp_path):
    CacheRepository.files.clear()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), CacheRepository) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield client_environment | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "huggingface"),
            "NEURON_COMPILE_CACHE_URL": str(tmp_path / "compile-cache"),
        }
        server.shutdown()


def test_each_kind_of_model_gives_the_cpus_answer(launch, tmp_path):
    cases = ["cache", "encoder", "sentences", "t5", "t5_beams", "t5_two_ranks", "whisper", "stable_diffusion"]
    launch(PROGRAM, *cases)
    assert json.loads((tmp_path / "outcomes.json").read_text()) == dict.fromkeys(cases, "ok")


def test_the_check_of_an_export_passes(launch, tmp_path):
    import transformers

    config = transformers.BertConfig(31, 16, 1, 2, 32)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    words = "--model bert --task text-classification --batch_size 1 --sequence_length 16 exported".split()
    done = launch("optimum-cli", "export", "neuron", *words, tool=["check"])
    output = done.stdout + done.stderr
    assert "PASS" in output and "all values close" in output and "DeviceWarning" not in output
    assert (tmp_path / "exported" / "model.neuron").exists()


def test_optimums_own_precompile_command_fills_the_cache_and_changes_no_file(launch, tmp_path):
    (result := tmp_path / "result.txt").write_text("earlier")
    script = (
        "import torch, torch_xla; x = torch.ones(2).to('xla') * 3;"
        "value = x.sum().item(); open('result.txt', 'w').write(str(value))"
    )
    command = "import sys; from optimum.neuron.utils.neuron_parallel_compile import main; sys.exit(main())"
    launch(sys.executable, "-c", command, sys.executable, "-c", script)
    assert result.read_text() == "earlier" and list(tmp_path.glob("compile-cache/*/*/model.neff"))
