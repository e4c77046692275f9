"""Only a rank that has the job's secret gets code run, whatever it writes to the store or to a socket."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

from distributed.launch import PROGRAMS, succeeded
from localneuron.device.collectives import exchange, mesh
from localneuron.device.collectives.job import Arrival
from localneuron.errors import HostError
from localneuron.frontends.torch.distributed import joining
from localneuron.network import LOOPBACK
from support import command

PASSWORD = partial(joining.proof, b"the job's key")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    result = command("python", PROGRAMS / "strangers.py", cwd=tmp_path_factory.mktemp("strangers"))
    return json.loads(succeeded(result).stdout)


@pytest.mark.parametrize("case", ["one user", "nodes with a secret"])
def test_ranks_with_the_secret_send_what_torch_xla_allows(outcomes, case):
    (numbers, by_default, forced, objects), was_unpickled = outcomes[case]
    assert numbers == forced == objects == "ran" and was_unpickled
    assert by_default.startswith("DeviceUnpicklingError: Weights only load failed")


@pytest.mark.parametrize("case", ["another user", "a wrong secret"])
def test_a_stranger_cannot_join(outcomes, case):
    (error,), was_unpickled = outcomes[case]
    assert "does not belong to this job" in error and not was_unpickled


def test_spawned_ranks_get_a_secret_of_their_own(outcomes):
    assert outcomes["spawned"]["0"] == outcomes["spawned"]["1"] and len(outcomes["spawned"]["0"]) == 64


def test_nodes_without_a_secret_exchange_values_and_no_code(outcomes):
    (numbers, *errors), was_unpickled = outcomes["nodes without a secret"]
    assert numbers == "ran" and not was_unpickled
    assert len(errors) == 3 and all("Set LOCALNEURON_JOB_SECRET" in error for error in errors)


def test_a_caller_without_the_password_does_not_take_a_ranks_place():
    with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor() as pool:
        addresses = dict.fromkeys((0, 1), listener.getsockname())
        with socket.create_connection(addresses[0]) as stranger:
            stranger.sendall(joining.proof(b"another key", 1, 0))
            first = pool.submit(mesh.connect, 0, listener, addresses, PASSWORD)
            with mesh.connect(1, listener, addresses, PASSWORD)[0] as own, first.result()[1] as accepted:
                assert accepted.getpeername() == own.getsockname() and stranger.recv(1) == b""


def test_a_listener_without_the_password_is_not_taken_for_a_rank():
    with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor() as pool:
        connecting = pool.submit(
            mesh.connect, 1, listener, dict.fromkeys((0, 1), listener.getsockname()), PASSWORD
        )
        with listener.accept()[0] as caller:
            caller.sendall(caller.recv(joining.PROOF_BYTES))  # All that it knows.
            with pytest.raises(HostError, match="answered in its place"):
                connecting.result()


def test_a_payload_that_the_transport_changed_is_refused():
    def meet(call, ranks, **brought):
        return [Arrival(call.digest, 0, **brought)] * 2

    def forge(out, own):
        out[:] = list(bytes(own) + b"evil")

    job, channel = SimpleNamespace(in_step=nullcontext, meet=meet), SimpleNamespace(all_gather=forge)
    with pytest.raises(HostError, match="not what rank 1 sent"):
        exchange.gather(job, lambda ranks: channel, "tag", b"good", (0, 1))
