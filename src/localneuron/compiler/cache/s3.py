"""A cache store in an S3 bucket. A lock is a lease, which expires when its holder stops renewing it."""

import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

from localneuron import differences, settings
from localneuron.compiler.cache.store import MAX_FILE_BYTES, FileInfo, Lock, unusable
from localneuron.errors import HostError

RENEWAL_SECONDS = 5.0
LEASE_SECONDS = 30.0

_MISSING = ("NoSuchKey", "404")
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict")
_NO_METADATA, _ATTEMPTS = "AWS_EC2_METADATA_DISABLED", 3

differences.Harmless(
    "S3 credentials come from the EC2 metadata service only under `AWS_EC2_METADATA_DISABLED=false`.",
    "inferred",
)


class _Lease(NamedTuple):
    tag: str
    is_live: bool


class S3Store:
    poll_seconds = 1.0

    def __init__(self, location: str, error: Callable[[str, str, str], HostError] = unusable) -> None:
        """`error` makes the error to raise from the location, a cause and a fix."""
        self.location, self._error = location, error
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        try:
            import boto3
            import botocore.session
            from botocore.config import Config
        except ImportError:
            raise error(location, "boto3 is not installed", "Install localneuron[s3]") from None
        # Without credentials, boto3 would ask the EC2 metadata service: a host that the user never named.
        with (
            self._translating_errors(),
            settings.temporarily(_NO_METADATA, os.environ.get(_NO_METADATA) or "true"),
        ):
            session = botocore.session.get_session()
            attempts = session.get_config_variable("max_attempts") or _ATTEMPTS
            config = Config(connect_timeout=5, read_timeout=30, retries={"total_max_attempts": attempts})
            self._client = boto3.session.Session(botocore_session=session).client("s3", config=config)

    @contextmanager
    def _translating_errors(self, *harmless: str) -> Iterator[None]:
        """Raise boto3's errors as `HostError`. An error whose code is in `harmless` just ends the block."""
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
        from urllib3.exceptions import HTTPError  # botocore lets a TLS failure within a body through.

        try:
            yield
        except NoCredentialsError as error:
            fix = f"Configure AWS credentials, or set {_NO_METADATA}=false to use an EC2 instance's role"
            raise self._error(self.location, str(error), fix) from None
        except (Boto3Error, BotoCoreError, ClientError, HTTPError, OSError, ValueError) as error:
            if not isinstance(error, ClientError) or error.response["Error"].get("Code") not in harmless:
                # Without permission to list, S3 answers a missing key with 403, and not with 404.
                fix = "Check that the bucket exists and that your credentials may list, read and write it"
                raise self._error(self.location, str(error), fix) from None

    def _address(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def read(self, name: str) -> bytes | None:
        with self._translating_errors(*_MISSING):
            answer = self._client.get_object(**self._address(name))
            with answer["Body"]:
                return answer["Body"].read() if answer["ContentLength"] <= MAX_FILE_BYTES else None
        return None

    def exists(self, name: str) -> bool:
        return any(found == name or found.startswith(f"{name}/") for found in self.files(name))

    def write(self, name: str, data: bytes) -> None:
        with self._translating_errors():
            self._client.put_object(**self._address(name), Body=data)

    def upload(self, path: Path, name: str) -> None:
        with self._translating_errors():
            self._client.upload_file(str(path), **self._address(name))

    def download(self, name: str, path: Path) -> None:
        with self._translating_errors():
            self._client.download_file(**self._address(name), Filename=str(path))

    def copy(self, source: str, target: str) -> None:
        with self._translating_errors():
            self._client.copy(self._address(source), **self._address(target))

    def touch(self, name: str) -> None:
        with suppress(HostError):
            self.write(name, b"")

    def remove(self, name: str) -> None:
        with self._translating_errors():
            self._client.delete_object(**self._address(name))

    def files(self, prefix: str, may_lag: bool = False) -> dict[str, FileInfo]:
        paginator = self._client.get_paginator("list_objects_v2")
        with self._translating_errors():
            pages = list(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix))
        return {
            item["Key"].removeprefix(self._prefix): FileInfo(item["Size"], item["LastModified"].timestamp())
            for page in pages
            for item in page.get("Contents", ())
        }

    def _lease(self, name: str) -> _Lease | None:
        with self._translating_errors(*_MISSING):
            answer: Any = self._client.head_object(**self._address(name))
            # By the server's clock alone, since ours may differ.
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            return _Lease(answer["ETag"], (now - answer["LastModified"]).total_seconds() <= LEASE_SECONDS)
        return None

    def _claim(self, name: str, replacing: str | None) -> str | None:
        """Write the lock if its ETag is still `replacing`, or if it is absent. Return the new ETag."""
        condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        content = f"{os.getpid()} {secrets.token_hex(8)}\n".encode()  # An ETag is a hash of the content.
        with self._translating_errors(*_TAKEN, *_MISSING):
            return self._client.put_object(**self._address(name), Body=content, **condition)["ETag"]
        # botocore sends a PUT again if its answer is lost, and the second then finds the first one's lock.
        with self._translating_errors(*_MISSING):
            answer = self._client.get_object(**self._address(name))
            with answer["Body"]:
                return answer["ETag"] if answer["Body"].read(len(content) + 1) == content else None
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
        """Renew the lease on a thread, and return the function that releases it.

        A lock that was cleared or taken over in the meantime is left alone.
        """
        released = threading.Event()

        def renew() -> None:
            nonlocal tag
            while tag and not released.wait(RENEWAL_SECONDS):
                with suppress(HostError):
                    tag = self._claim(name, tag)

        def release() -> None:
            released.set()
            renewer.join()
            with suppress(HostError):  # The lease will expire anyway.
                if (lease := self._lease(name)) and lease.tag == tag:
                    self.remove(name)

        renewer = threading.Thread(target=renew, name="cache-lease", daemon=True)
        renewer.start()
        return release
