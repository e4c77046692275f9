"""The monitor's three scripts, against servers of the test's own."""

import json
import shutil
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import torch_neuronx
from localneuron.simulations import current_simulation

X = torch.ones(8, 256)
TAG = 'web\t"1"\\ é'
CONFIG = {"period": "100ms", "neuron_runtimes": [{"metrics": [{"type": "execution_stats"}]}]}
KUBELET = """
import grpc, sys
from concurrent.futures import ThreadPoolExecutor

handlers = {"List": grpc.unary_unary_rpc_method_handler(lambda *_: bytes.fromhex(sys.argv[1]))}
service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", handlers)
server = grpc.server(ThreadPoolExecutor(1), [service])
server.add_insecure_port("unix:kubelet.sock")
server.start()
print("ready", flush=True)
server.wait_for_termination()
"""


def address_of(server):
    """Of a process that was given port 0. A port that was chosen for it could be taken in the meantime."""
    while server.poll() is None:
        for connection in psutil.Process(server.pid).net_connections():
            if connection.status == psutil.CONN_LISTEN:
                assert connection.laddr.ip == "127.0.0.1"
                return f"127.0.0.1:{connection.laddr.port}"
        time.sleep(0.1)
    pytest.fail(f"{server.args} ended with status {server.returncode}")


def eventually(url, read):
    """The first true result of `read` on the page. The suite's timeout bounds the wait."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        with suppress(OSError), opener.open(url) as response:
            if result := read(response.read().decode()):
                return result
        time.sleep(0.1)


@pytest.fixture
def report(start, traced, monkeypatch):
    """A real one, with three executions written into it."""
    monkeypatch.setenv("NEURON_PROCESS_TAG", TAG)
    current_simulation().cores.release()  # The tag is read as the cores are taken.
    traced(X)
    report = json.loads(start("neuron-monitor").stdout.readline())
    report["neuron_runtime_data"][0]["report"]["execution_stats"]["execution_summary"]["completed"] = 3
    return report


@pytest.mark.skipif(not shutil.which("prometheus"), reason="no prometheus on PATH")
def test_prometheus_counts_the_calls_of_data_parallel(start, traced):
    Path("monitor.conf").write_text(json.dumps(CONFIG))
    monitor = start("neuron-monitor -c monitor.conf")
    exporter = address_of(start("neuron-monitor-prometheus.py --port 0", stdin=monitor.stdout))
    eventually(f"http://{exporter}", lambda text: "instance_info" in text)
    job = {"job_name": "neuron", "scrape_interval": "2s", "static_configs": [{"targets": [exporter]}]}
    Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    options = "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:0"
    server = address_of(start(f"{shutil.which('prometheus')} {options}"))
    parallel = torch_neuronx.DataParallel(traced)
    for executions in (50, 100):
        for _ in range(25):
            parallel(torch.ones(16, 256))  # One execution on each of two cores.

        def reached(text, least=executions):
            return [n for r in json.loads(text)["data"]["result"] if (n := int(r["value"][1])) >= least]

        query = f"http://{server}/api/v1/query?query=sum(execution_status_total)"
        assert eventually(query, reached) == [executions]


def scraped(exporter, wanted):
    def read(text):
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        return any(map(wanted, samples)) and samples

    return eventually(f"http://{address_of(exporter)}/metrics", read)


def test_the_exporter_adds_up_periods_and_outlives_processes_and_bad_lines(start, report):
    exporter = start("neuron-monitor-prometheus.py --port 0", stdin=subprocess.PIPE)
    repeat = json.loads(json.dumps(report))
    repeat["neuron_runtime_data"][0]["report"]["execution_stats"]["repeated"] = True
    print(*map(json.dumps, [report, repeat, [], report]), "{cut", sep="\n", file=exporter.stdin, flush=True)
    names = {
        sample.name
        for sample in scraped(exporter, lambda s: s.name == "execution_status_total" and s.value == 6)
    }
    assert names >= {"neuroncore_utilization_ratio", "neuron_runtime_memory_used_bytes", "system_vcpu_count"}

    later = report | {
        "neuron_runtime_data": [],
        "instance_info": report["instance_info"] | {"ami_id": "last"},
    }
    print(json.dumps(later), file=exporter.stdin, flush=True)
    samples = scraped(exporter, lambda sample: sample.labels.get("ami_id") == "last")
    assert [(s.labels["runtime_tag"], s.value) for s in samples if s.value and "runtime_tag" in s.labels] == [
        (TAG.replace("\t", r"\t"), 6)  # Control characters are spelt out.
    ]


def test_cloudwatch_gets_the_counts(tool, report):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_ENDPOINT_URL": url}
        variables |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
        line = "neuron-monitor-cloudwatch.py --namespace neuron_test --region us-west-2"
        tool(line, stdin=f"{json.dumps(report)}\n" * 2, **variables)
        assert "Invalid endpoint" in tool(line, status=1, **variables | {"AWS_ENDPOINT_URL": "http://"})
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            client = boto3.Session().client("cloudwatch", "us-west-2")
            dimensions = [{"Name": "status_type", "Value": "completed"}]
            metric, *_ = client.list_metrics(Namespace="neuron_test", Dimensions=dimensions)["Metrics"]
            assert all(
                each["Value"].isascii() and each["Value"].isprintable() for each in metric["Dimensions"]
            )
            window = {"StartTime": time.time() - 3600, "EndTime": time.time() + 3600, "Period": 7200}
            points = client.get_metric_statistics(**metric, **window, Statistics=["Sum"], Unit="Count")
        assert sum(point["Sum"] for point in points["Datapoints"]) == 6
    finally:
        server.stop()


def test_pods_from_a_kubelet_reach_the_exporter_in_the_manuals_order(start, tool, report):
    def nested(number, *parts):
        body = b"".join(parts)
        return bytes([number << 3 | 2, len(body)]) + body

    devices = nested(2, nested(1, b"aws.amazon.com/neuron"), nested(2, b"0"))
    pods = nested(1, nested(1, b"p0"), nested(2, b"n0"), nested(3, nested(1, b"c0"), devices, b"\x18\x07"))
    # In a process of its own, since gRPC's threads would disturb the tests that fork.
    kubelet, path, line = start("python -c", KUBELET, pods.hex()), "kubelet.sock", json.dumps(report)
    assert kubelet.stdout.readline() == "ready\n"
    exporter = start("neuron-monitor-prometheus.py --port 0 --enable-k8s-info", stdin=subprocess.PIPE)
    adder = start("neuron-monitor-k8s-info.py --period 30 --socket", path, stdin=exporter.stdout)
    print(line, file=exporter.stdin, flush=True)
    info = json.loads(adder.stdout.readline())["neuron_k8s_info"]
    pod = {"pod_name": "p0", "namespace": "n0", "container_name": ["c0"]}
    assert (info["neurondevices_k8s_info"], info["neuroncores_k8s_info"]) == (
        {"0": pod},
        {"0": pod, "1": pod},
    )
    print(line, file=exporter.stdin, flush=True)
    scraped(exporter, lambda sample: sample.labels.get("pod_name") == "p0")
    kubelet.kill()
    kubelet.wait()
    alone = json.loads(tool("neuron-monitor-k8s-info.py --socket", path, stdin=line))
    assert "Cannot list the pods" in alone["neuron_k8s_info"]["error"]
