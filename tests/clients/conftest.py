"""These tests drive the real clients, and run only in the environment of `scripts/test-clients`."""

import http.server
import importlib.util
import json
import os
import subprocess
import sys
import threading

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("optimum") else ["test_*.py"]


class EmptyCacheRepository(http.server.BaseHTTPRequestHandler):
    """A Hub on which every repository exists, and holds nothing."""

    def do_GET(self):
        is_api, is_listing = self.path.startswith("/api/models/"), "/tree/" in self.path
        name = "/".join(self.path.split("?")[0].split("/")[3:5])
        body = json.dumps([] if is_listing else {"id": name, "sha": "0" * 40, "siblings": []}).encode()
        self.send_response(200 if is_api else 404)
        if not is_api:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyCacheRepository) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def client_environment(hub):
    return os.environ | {"HF_ENDPOINT": hub, "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


@pytest.fixture
def launch(client_environment, tmp_path):
    """Run a command, or a Python file, under `localneuron run` or `check`. It must succeed."""

    def launch(*command, instance="inf2.xlarge", tool=("run",), **variables):
        words = [sys.executable] * str(command[0]).endswith(".py") + list(map(str, command))
        done = subprocess.run(
            ["localneuron", *map(str, tool), "--instance", instance, "--", *words],
            cwd=tmp_path,
            env=client_environment | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
        return done

    return launch
