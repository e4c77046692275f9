"""Strangers get nothing, bad frames are dropped, and a job can cross a network."""

import contextlib
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.byteps.cluster import HERE
from tests.byteps.recipes import Model, sgd, train

from localneuron.libraries.byteps.compressors import Compressor
from localneuron.libraries.byteps.net import messages, security, wire
from localneuron.libraries.byteps.net.wire import Kind, MalformedError, Packet
from localneuron.libraries.byteps.server import MismatchError, Rounds
from support import relative_error

SECRET = "a secret of some length"
PARTITION = 4096
SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
PAUSED = """
    push_pull('a', [rank + 1])
    print('paused')
    until('go')
    print('sum', push_pull('a', [rank + 1])[0])
"""


def answers(port, frames, prepare):
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        prepare(peer)
        peer.connect(f"tcp://127.0.0.1:{port}")
        with contextlib.suppress(zmq.Again):
            peer.send_multipart(frames, zmq.NOBLOCK)
        return bool(peer.poll(300))


def finish(cluster, roles):
    (cluster.folder / "go").touch()
    assert all("sum 3" in worker.succeeds() for worker in roles[2:])
    return [role.succeeds() for role in roles[:2]]


def test_peers_without_the_secret_get_nothing_and_the_job_goes_on(cluster):
    roles = cluster.whole(PAUSED, LOCALNEURON_PS_SECRET=SECRET, BYTEPS_LOG_LEVEL="INFO")
    roles[3].says("paused")
    server_port = int(re.search(r"Listening on tcp://127.0.0.1:(\d+)", roles[1].output)[1])

    def knows_only_the_public_key(peer):
        security.present(peer, SECRET.encode())
        peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()

    strangers = [
        lambda peer: None,
        lambda peer: security.present(peer, b"guess", False),
        knows_only_the_public_key,
    ]
    for prepare in strangers:
        assert not answers(cluster.port, [messages.encode("fail", text="a stranger's")], prepare)
        assert not answers(server_port, wire.encode(Packet(Kind.HELLO, 0)), prepare)
    for port in (cluster.port, server_port):
        with socket.create_connection(("127.0.0.1", port)) as raw, contextlib.suppress(ConnectionError):
            raw.sendall(np.random.default_rng(0).bytes(100_000))
    cluster.worker(1, PAUSED, LOCALNEURON_PS_SECRET=SECRET[::-1]).fails("Refused by the scheduler", "SECRET")
    assert not any("Dropped" in output or SECRET in output for output in finish(cluster, roles))


def test_bad_frames_from_an_admitted_peer_are_dropped(cluster):
    marker = cluster.folder / "unpickled"

    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    junk = [[b""], [b"[" * 100_000], [pickle.dumps(Marks())], [b"x" * 48, pickle.dumps(Marks())], [b"a"] * 9]
    out_of_place = [[messages.encode("leave")], [bytes(each) for each in wire.encode(Packet(Kind.HELLO, 0))]]
    (cluster.folder / "junk").write_text(
        json.dumps([[f.hex() for f in each] for each in junk + out_of_place])
    )
    # A worker is told the server's token, so the bad frames come from beside one.
    code = """
    import json, zmq
    from localneuron.libraries.byteps.net import security

    push_pull('a', [0])
    real = bps.engine()._route._pipeline._connections._sockets[0]
    with bps.engine()._loop_lock:
        server = real.last_endpoint, real.plain_password, False
    scheduler = "tcp://127.0.0.1:" + os.environ["DMLC_PS_ROOT_PORT"], security.job_secret(), True
    junk = [[bytes.fromhex(frame) for frame in message] for message in json.load(open("junk"))]
    for endpoint, secret, encrypted in [server, scheduler] * rank:
        for batch in (junk, [[bytes(5_000_000)]]):
            with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
                peer.linger = 10_000
                security.present(peer, secret, encrypted)
                peer.connect(endpoint)
                for message in batch:
                    peer.send_multipart(message)
                peer.poll(500)
    """
    roles = cluster.whole(code + PAUSED, LOCALNEURON_PS_SECRET=SECRET, BYTEPS_PARTITION_BYTES=PARTITION * 8)
    roles[3].says("paused")
    # The oversized frame never reaches the role at all.
    assert [output.count("Dropped a message") for output in finish(cluster, roles)] == [7, 7]
    assert not marker.exists()


def test_a_secret_file_that_others_can_read_is_refused(cluster):
    path = cluster.folder / "cache/localneuron/ps-secret"
    path.parent.mkdir(parents=True)
    path.write_text(SECRET)
    path.chmod(0o644)
    cluster.scheduler().fails(str(path), "you alone can read")


COMPRESSORS = [
    Compressor("onebit", ef="vanilla"),
    Compressor("topk", 3),
    Compressor("randomk", 0.5),
    Compressor("dithering", 5, partition="natural"),
]


@st.composite
def packets(draw):
    kind, dtype, length = (
        draw(st.sampled_from(Kind)),
        draw(st.sampled_from(wire.DTYPES)),
        draw(st.integers(0, 9)),
    )
    values, compressor = np.arange(length).astype(dtype), None
    if kind not in (Kind.SUM, Kind.OFFER, Kind.SEED, Kind.ADD, Kind.RESULT):
        values = values[:0]
    elif length and draw(st.booleans()):
        kind, dtype, compressor = Kind.SUM, np.dtype("float32"), draw(st.sampled_from(COMPRESSORS))
        values = compressor.pack(np.arange(length, dtype=dtype), 0, 0, 1)
    return Packet(kind, 0, 0, dtype, length, draw(st.integers(-9, 9)), 0.5, values, compressor)


@st.composite
def damaged(draw, messages):
    frames = [bytearray(frame) for frame in draw(messages)]
    for _ in range(draw(st.integers(1, 3))):
        frame = draw(st.sampled_from(frames))
        start, patch = draw(st.integers(0, len(frame))), draw(st.binary(max_size=4))
        frame[start : start + draw(st.sampled_from([len(patch), len(patch), 0, 5]))] = patch
    return frames[: draw(st.sampled_from([9, 9, 9, 1, 2]))]


def frames_of(packet):
    return [bytes(frame) for frame in wire.encode(packet)]


@SEEDED
@given(packets())
def test_a_packet_survives_the_wire(packet):
    decoded = wire.decode(frames_of(packet), PARTITION)
    assert decoded[:7] == packet[:7] and decoded.compressor == packet.compressor
    assert decoded.values.tobytes() == packet.values.tobytes()


@settings(SEEDED, max_examples=1000)
@given(damaged(packets().map(frames_of)))
def test_a_damaged_packet_is_dropped_or_can_be_served(frames):
    with contextlib.suppress(MalformedError, MismatchError):
        packet = wire.decode(frames, PARTITION)
        assert packet.length * packet.dtype.itemsize <= PARTITION
        for answer, _ in Rounds(workers=1).push(0, packet)():
            assert frames_of(answer)[0][8:32] == frames[0][8:32]  # The same key, round and length.


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.floats(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["name", "number", "text"]), inner),
    max_leaves=4,
)


@SEEDED
@given(
    damaged(st.just([messages.encode("declared", name="w", number=3)]))
    | st.tuples(st.just("declared") | JSON, JSON).map(lambda pair: [json.dumps(pair).encode()])
)
def test_a_damaged_message_is_dropped_or_has_the_right_fields(frames):
    with contextlib.suppress(MalformedError):
        message, fields = messages.decode(frames)
        assert message == "declared" and {n: type(v) for n, v in fields.items()} == {
            "name": str,
            "number": int,
        }


def test_the_header_is_that_of_protocol_1():
    key, round, length = "0100010000000000", "0200000000000000", "0100000000000000"
    header = f"425053 01 01 07 0000 {key} {round} {length} ffffffffffffffff 000000000000e03f"
    packet = wire.decode([bytes.fromhex(header), bytes.fromhex("0000803f")], PARTITION)
    assert packet[:7] == (Kind.SUM, 65537, 2, np.float32, 1, -1, 0.5) and packet.values.tolist() == [1]


@pytest.fixture
def hosts():
    """For each of four new network namespaces, the words that run a command in it. A bridge joins them."""
    holders = []

    def inside(holder):
        return ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

    def ip(holder, *lines):
        script = "\n".join(lines)
        subprocess.run(
            [*inside(holder), "ip", "-batch", "-"], input=script, text=True, check=True, capture_output=True
        )

    try:
        if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
            pytest.skip("needs unshare, nsenter and ip")
        for _ in range(4):
            # It lives until its input closes, and its namespace with it.
            command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
            holders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            if not holders[-1].stdout.readline():
                pytest.skip("this host does not allow network namespaces")
        try:
            ip(holders[0], "link add eth0 type bridge")
            for number, holder in enumerate(holders[1:]):
                link = f"link add port{number} type veth peer name eth0 netns {holder.pid}"
                ip(holders[0], link, f"link set port{number} master eth0 up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this host cannot join network namespaces: {error.stderr}")
        for number, holder in enumerate(holders, 1):
            ip(holder, f"address add 192.0.2.{number}/24 dev eth0", "link set eth0 up", "link set lo up")
        yield [inside(holder) for holder in holders]
    finally:
        for holder in holders:
            holder.communicate()


# It watches the interface of one of those namespaces for the header of a push of float32.
COUNT_IN_CLEAR = """
import os, select, socket
capture = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
capture.bind(("eth0", 0))
print("capturing")
seen = clear = 0
while not os.path.exists("captured"):
    if select.select([capture], [], [], 0.1)[0]:
        packet = capture.recv(100_000)
        seen, clear = seen + len(packet), clear + packet.count(b"BPS\\x01\\x01\\x07\\0\\0")
print(seen, clear)
"""


def test_a_job_across_network_namespaces_trains_encrypted(cluster, hosts):
    cluster.variables |= {"DMLC_PS_ROOT_URI": "192.0.2.1", "BYTEPS_LOG_LEVEL": "INFO"}
    cluster.server(prefix=hosts[1]).fails("The env LOCALNEURON_PS_SECRET is missing", "192.0.2.1")
    cluster.roles.pop()
    cluster.variables["LOCALNEURON_PS_SECRET"] = SECRET
    capture = cluster.start([sys.executable, "-c", COUNT_IN_CLEAR], prefix=hosts[1])
    capture.says("capturing")
    command = [sys.executable, HERE / "scenarios.py", "plain"]
    workers = [cluster.worker(number, command, prefix=hosts[2 + number]) for number in range(2)]
    server = cluster.server(prefix=hosts[1], DMLC_INTERFACE="eth0")
    cluster.scheduler(prefix=hosts[0])
    assert re.search(r"Listening on tcp://192.0.2.2:\d+, encrypted", server.succeeds())
    (cluster.folder / "captured").touch()
    cluster.all_succeed()
    seen, in_clear = map(int, capture.output.split()[-2:])
    assert seen > 100_000 and not in_clear
    model = Model()
    expected = train(model, sgd(model))
    for rank in range(len(workers)):
        assert relative_error(torch.load(cluster.folder / f"rank{rank}.pt")["plain"], expected) < 1e-6
