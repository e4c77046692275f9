"""A signal is how a server ends, and so no failure. For any other program it still is one."""

import signal
import socket
import subprocess

import psutil
import pytest
import torch

import torch_neuronx
from localneuron.analysis.check import summary
from localneuron.cli.descendants import Descendants


def serve():
    torch_neuronx.trace(torch.nn.Linear(4, 4), torch.ones(1, 4))(torch.ones(1, 4))


def verdict_of(folder, status, **keywords):
    report = summary.summarise(folder, ["job"], status, {}, {}, **keywords)
    return report["outcome"], report["exit_status"]


def test_only_a_server_that_served_may_end_by_a_signal(observed):
    observed(serve)
    for status in (130, 143):
        assert verdict_of(observed.folder, status, has_listened=True) == ("PASS", 0)
        assert verdict_of(observed.folder, status) == ("FAIL", status)
    assert verdict_of(observed.folder, 137, has_listened=True) == ("FAIL", 137)
    observed(lambda: None)
    assert verdict_of(observed.folder, 143, has_listened=True) == ("FAIL", 143)


@pytest.mark.parametrize("listens", [True, False])
def test_a_port_is_seen_when_the_signal_comes(listens, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as port:
        kept = [port.fileno()] * listens
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=kept) as child:
            monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [psutil.Process(child.pid)])
            (descendants := Descendants()).on_signal(signal.SIGTERM)
    assert descendants.has_listened == listens and descendants.stopped_at


def test_the_ports_of_torch_distributed_make_no_server(monkeypatch):
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [psutil.Process()])
    before = {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}
    if before:
        pytest.skip("an earlier test has left a port open")
    store = torch.distributed.TCPStore("127.0.0.1", 0, 1, is_master=True)
    (descendants := Descendants()).on_signal(signal.SIGINT)
    assert store.port and not descendants.has_listened
