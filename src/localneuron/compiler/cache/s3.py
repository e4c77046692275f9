"""A cache in an S3 bucket. A lock is a lease, which lapses when its holder stops renewing it."""

import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from localneuron import settings
from localneuron.compiler.cache.store import MAX_FILE_BYTES, Lock, Stored, unusable
from localneuron.errors import HostError

RENEWAL_SECONDS = 5.0
LEASE_SECONDS = 30.0

_MISSING = ("NoSuchKey", "404")
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict")


class _Lease(NamedTuple):
    tag: str
    is_live: bool


class S3Store:
    poll_seconds = 1.0

    def __init__(self, location: str) -> None:
        self.location = location
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise unusable(location, "boto3 is not installed", "Install localneuron[s3]") from None
        config = Config(connect_timeout=5, read_timeout=30, retries={"total_max_attempts": 3})
        # Without credentials, boto3 would ask the EC2 metadata service: a host that the user never named.
        with self._explained(), settings.temporarily("AWS_EC2_METADATA_DISABLED", "true"):
            self._client = boto3.session.Session().client("s3", config=config)

    @contextmanager
    def _explained(self, *harmless: str) -> Iterator[None]:
        """An answer whose code is among `harmless` just ends the block."""
        from botocore.exceptions import BotoCoreError, ClientError
        from urllib3.exceptions import HTTPError  # botocore lets a TLS failure within a body through.

        try:
            yield
        except (BotoCoreError, ClientError, HTTPError, ValueError) as error:
            if not isinstance(error, ClientError) or error.response["Error"].get("Code") not in harmless:
                # Without leave to list, S3 answers a missing key with 403, and not with 404.
                fix = "Check that the bucket exists and that your credentials may list, read and write it"
                raise unusable(self.location, str(error), fix) from None

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def read(self, name: str) -> bytes | None:
        with self._explained(*_MISSING):
            answer = self._client.get_object(**self._address(name))
            with answer["Body"]:
                return answer["Body"].read() if answer["ContentLength"] <= MAX_FILE_BYTES else None
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._explained():
            self._client.put_object(**self._address(name), Body=data)

    def touch(self, name: str) -> None:
        with suppress(HostError):
            self.write(name, b"")

    def remove(self, name: str) -> None:
        with self._explained():
            self._client.delete_object(**self._address(name))

    def files(self, prefix: str, may_lag: bool = False) -> dict[str, Stored]:
        paginator = self._client.get_paginator("list_objects_v2")
        with self._explained():
            pages = list(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix))
        return {
            item["Key"].removeprefix(self._prefix): Stored(item["Size"], item["LastModified"].timestamp())
            for page in pages
            for item in page.get("Contents", ())
        }

    def _lease(self, name: str) -> _Lease | None:
        with self._explained(*_MISSING):
            answer: Any = self._client.head_object(**self._address(name))
            # By the server's clock alone, since ours may differ.
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            return _Lease(answer["ETag"], (now - answer["LastModified"]).total_seconds() <= LEASE_SECONDS)
        return None

    def _claim(self, name: str, replacing: str | None) -> str | None:
        """Write a lock if its ETag is still that one, or if there is still none. Gives the new ETag."""
        condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        content = f"{os.getpid()} {secrets.token_hex(8)}\n".encode()  # An ETag is a hash of the content.
        with self._explained(*_TAKEN, *_MISSING):
            return self._client.put_object(**self._address(name), Body=content, **condition)["ETag"]
        return None

    def is_locked(self, name: str) -> bool:
        lease = self._lease(name)
        return lease is not None and lease.is_live

    def try_lock(self, name: str) -> Lock | None:
        lease = self._lease(name)
        if lease and lease.is_live:
            return None
        tag = self._claim(name, lease.tag if lease else None)
        return Lock(self._renewing(name, tag), was_abandoned=lease is not None) if tag else None

    def _renewing(self, name: str, tag: str | None) -> Callable[[], None]:
        """Gives what ends the lease. A lock that was cleared or taken over meanwhile is left alone."""
        released = threading.Event()

        def renew() -> None:
            nonlocal tag
            while tag and not released.wait(RENEWAL_SECONDS):
                with suppress(HostError):
                    tag = self._claim(name, tag)

        def release() -> None:
            released.set()
            renewer.join()
            with suppress(HostError):  # It will lapse.
                if (lease := self._lease(name)) and lease.tag == tag:
                    self.remove(name)

        renewer = threading.Thread(target=renew, name="cache-lease", daemon=True)
        renewer.start()
        return release
