"""The secret by which ranks prove that they belong to one job.

Anyone who can reach the job's store can write to it, and gloo takes any caller, so neither is trusted.
"""

import fcntl
import hmac
import os
import secrets

from localneuron import settings
from localneuron.device import instance, state

PROOF_BYTES = 32


def secret() -> bytes:
    """The one that is set, or else that of this user's state folder, which is made on first use."""
    if given := settings.JOB_SECRET.get():
        return os.fsencode(given)
    with open(state.open_file(os.path.join(instance.home_folder(), "jobs"), "secret"), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if len(stored := file.read()) < PROOF_BYTES:
            file.seek(0)
            file.write(stored := secrets.token_bytes(PROOF_BYTES))
        return stored


def proof(key: bytes, *parts: object) -> bytes:
    """What only a holder of `key` can compute. The parts are plain values, such as numbers and texts."""
    return hmac.digest(key, repr(parts).encode(), "sha256")
