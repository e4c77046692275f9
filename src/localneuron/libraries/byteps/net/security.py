"""Authentication and encryption. ZeroMQ checks a peer in the handshake, before a role reads from it."""

import hmac
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import zmq
from zmq.utils import z85

from localneuron import settings
from localneuron.errors import HostError, SettingError
from localneuron.libraries.byteps.net import addresses
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.settings import byteps

_SHORTEST_SECRET = 16
_NO_SECRET = b"an insecure job admits anyone"
_MAKE_ONE = f"Give every role the same {byteps.PS_SECRET.name}, such as the output of `openssl rand -hex 32`."


def new_secret() -> str:
    return secrets.token_hex(32)


def job_secret(*reachable_at: str) -> bytes:
    """Return the secret of a job that listens on these addresses."""
    if (given := byteps.PS_SECRET.get()) is not None:
        if len(given) < _SHORTEST_SECRET:
            raise SettingError(
                f"Invalid value for {byteps.PS_SECRET.name}",
                cause=f"it has fewer than {_SHORTEST_SECRET} characters, so it could be guessed",
                fix=_MAKE_ONE,
            )
        return os.fsencode(given)
    if byteps.PS_INSECURE.get():
        return _NO_SECRET
    for address in reachable_at:
        if not addresses.is_loopback(address):
            raise SettingError(
                f"The env {byteps.PS_SECRET.name} is missing",
                cause=f"other hosts can reach {address}, and whoever joins a job can run code in its workers",
                fix=f"{_MAKE_ONE} On a network that you trust, {byteps.PS_INSECURE.name}=1 does without.",
            )
    return _users_secret()


def encrypts_tensors(address: str) -> bool:
    chosen = byteps.PS_ENCRYPT.get()
    return not (addresses.is_loopback(address) or byteps.PS_INSECURE.get()) if chosen is None else chosen


def _users_secret() -> bytes:
    path = Path(os.path.expanduser(settings.XDG_CACHE_HOME.get()), "localneuron", "ps-secret")
    try:
        if not os.path.lexists(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
                print(new_secret(), file=new, flush=True)
                os.link(new.name, path)  # Of roles that start together, one wins and all read its secret.
        found = path.lstat()
        is_private = (
            stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077
        )
        if is_private and len(secret := path.read_bytes().strip()) >= _SHORTEST_SECRET:
            return secret
        cause = "it is not a file that holds a secret and that you alone can read"
    except OSError as error:
        cause = error.strerror or str(error)
    raise HostError(
        f"Cannot keep the secret of local BytePS jobs in {path}",
        cause=cause,
        fix=f"Remove that file, or set {byteps.PS_SECRET.name}.",
    )


def _key_pair(secret: bytes, side: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(hmac.digest(secret, b"localneuron ps 1 " + side, "sha256"))
    return zmq.curve_public(private), private


def guard(loop: Loop, listener: zmq.Socket, secret: bytes, encrypted: bool = True) -> zmq.Socket:
    """Admit only peers that know the secret. Return the ZAP handler, of which a loop has one."""
    if encrypted:
        listener.curve_server, listener.curve_secretkey = True, _key_pair(secret, b"listener")[1]
        expected = z85.decode(_key_pair(secret, b"dialler")[0])
    else:
        listener.plain_server, expected = True, secret

    def decide(request: list[zmq.Frame]) -> None:
        # ZeroMQ's authentication protocol: the last frame is the client's key or its password.
        status = b"200" if hmac.compare_digest(request[-1].bytes, expected) else b"400"
        zap_handler.send_multipart([b"1.0", request[1].bytes, status, b"", b"", b""])

    zap_handler = loop.socket(zmq.REP, decide)
    zap_handler.bind("inproc://zeromq.zap.01")
    listener.zap_domain = b"byteps"
    return zap_handler


def present(client: zmq.Socket, secret: bytes, encrypted: bool = True) -> None:
    if encrypted:
        client.curve_serverkey = _key_pair(secret, b"listener")[0]
        client.curve_publickey, client.curve_secretkey = _key_pair(secret, b"dialler")
    else:
        client.plain_username, client.plain_password = b"worker", secret
