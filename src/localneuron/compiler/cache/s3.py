"""A cache in an S3 bucket. A lock is a lease, which lapses when its holder stops renewing it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from localneuron import settings
from localneuron.compiler.cache.store import MAX_FILE_BYTES, Lock, Stored, unusable
from localneuron.errors import HostError

RENEWAL_SECONDS = 5.0
LEASE_SECONDS = 30.0

_MISSING = ("NoSuchKey", "404")
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict")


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

        try:
            yield
        except (BotoCoreError, ClientError, ValueError) as error:
            if not isinstance(error, ClientError) or error.response["Error"].get("Code") not in harmless:
                fix = "Check that the bucket exists and that your credentials may read and write it"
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

    def files(self, prefix: str) -> dict[str, Stored]:
        paginator = self._client.get_paginator("list_objects_v2")
        with self._explained():
            pages = list(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix))
        return {
            item["Key"].removeprefix(self._prefix): Stored(item["Size"], item["LastModified"].timestamp())
            for page in pages
            for item in page.get("Contents", ())
        }

    def _age(self, name: str) -> float | None:
        """By the server's clock alone, since ours may differ."""
        with self._explained(*_MISSING):
            answer: Any = self._client.head_object(**self._address(name))
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            return (now - answer["LastModified"]).total_seconds()
        return None

    def is_locked(self, name: str) -> bool:
        age = self._age(name)
        return age is not None and age <= LEASE_SECONDS

    def try_lock(self, name: str) -> Lock | None:
        age = self._age(name)
        if age is not None:
            if age <= LEASE_SECONDS:
                return None
            self.remove(name)
        owner = f"{os.getpid()}\n".encode()
        with self._explained(*_TAKEN):
            self._client.put_object(**self._address(name), Body=owner, IfNoneMatch="*")
            return self._leased(name, owner, was_abandoned=age is not None)
        return None

    def _leased(self, name: str, owner: bytes, was_abandoned: bool) -> Lock:
        released = threading.Event()

        def renew() -> None:
            while not released.wait(RENEWAL_SECONDS):
                with suppress(HostError):
                    self.write(name, owner)

        def release() -> None:
            released.set()
            renewer.join()
            with suppress(HostError):  # It will lapse.
                self.remove(name)

        renewer = threading.Thread(target=renew, name="cache-lease", daemon=True)
        renewer.start()
        return Lock(release, was_abandoned)
