"""The addresses that roles listen on. No wildcard is bound unless the user asks for one."""

import hashlib
import ipaddress
import os
import socket

import psutil
import zmq

from localneuron import network, system
from localneuron.libraries.byteps.job import Job, JobError, RankInfo, invalid
from localneuron.settings import Setting, byteps

_LOCAL = "@" if system.IS_LINUX else "/tmp/"  # Only Linux has sockets that are no files.


def resolve(host: str, setting: Setting) -> str:
    try:
        return network.resolve(host.strip("[]"))
    except (OSError, UnicodeError) as error:
        raise invalid(setting, f"it names no host that can be found: {error}") from None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def scheduler_address(job: Job) -> str:
    return network.LOOPBACK if byteps.DMLC_LOCAL.get() else resolve(job.host, byteps.DMLC_ROOT_URI)


def endpoint(address: str, port: int) -> str:
    """Make a ZeroMQ endpoint. Port 0 means any free port."""
    if byteps.DMLC_LOCAL.get():
        return f"ipc://{_LOCAL}localneuron-ps-{os.geteuid()}-{port or os.urandom(8).hex()}"
    return f"tcp://{f'[{address}]' if ':' in address else address}:{port or '*'}"


def own_address(job: Job) -> str:
    if byteps.DMLC_LOCAL.get():
        return network.LOOPBACK
    if host := byteps.DMLC_NODE_HOST.get():
        return resolve(host, byteps.DMLC_NODE_HOST)
    if interface := byteps.DMLC_INTERFACE.get():
        found = [x.address for x in psutil.net_if_addrs().get(interface, ()) if x.family == socket.AF_INET]
        if not found:
            raise invalid(byteps.DMLC_INTERFACE, "it has no IPv4 address")
        return found[0]
    return address_towards_scheduler(job)


def address_towards_scheduler(job: Job) -> str:
    target = scheduler_address(job)
    try:
        return network.address_towards(target, job.port)
    except OSError as error:
        raise invalid(byteps.DMLC_ROOT_URI, f"this host has no route to it: {error.strerror}") from None


def local_endpoint(place: RankInfo, secret: bytes, generation: int) -> str:
    """Return the endpoint for a worker's local ranks. It is private to them, and new after `resume`."""
    identity = (secret, place.job.host, place.job.port, place.worker, byteps.PS_LAUNCH.get(), generation)
    name = "byteps-" + hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
    folder = byteps.BYTEPS_SOCKET_PATH.get()
    if folder is None:
        return f"ipc://{_LOCAL}{name}"
    path = os.path.join(os.path.abspath(folder), name)
    if not os.path.isdir(folder) or len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
        longest = zmq.IPC_PATH_MAX_LEN - len(name) - 1
        raise invalid(byteps.BYTEPS_SOCKET_PATH, f"it must be a folder whose path fits {longest} bytes")
    return f"ipc://{path}"


def bind(listener: zmq.Socket, endpoint: str, who: str, hint: str) -> str:
    listener.ipv6 = "[" in endpoint
    try:
        listener.bind(endpoint)
    except zmq.ZMQError as error:
        raise JobError(
            f"{who} cannot listen on {endpoint}: {os.strerror(error.errno or 0)}. {hint}"
        ) from None
    return listener.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(client: zmq.Socket, endpoint: str) -> None:
    client.ipv6 = "[" in endpoint
    try:
        client.connect(endpoint)
    except zmq.ZMQError as error:
        raise JobError(f"Cannot connect to {endpoint}: {error}") from None
