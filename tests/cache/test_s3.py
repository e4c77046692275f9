"""An `s3://` cache, against moto's server on loopback."""

# ruff: noqa: F811

import math
import os
import socket
import sys
import time

import boto3
import pytest

import libneuronxla
from cache.jobs import compiler, module, refused, triple
from localneuron.compiler.cache import s3
from localneuron.errors import DeviceError, HostError
from mock_s3 import bucket, keys, port  # noqa: F401
from support import command


def square(size=2):
    return libneuronxla.neuron_xla_compile(module(size), [], "stablehlo")


def test_hits_failures_and_damage_work_as_in_a_folder(bucket, rerun, lookups):
    for _ in range(2):
        rerun()
        triple()
    (neff,) = (key for key in keys(bucket) if key.endswith("/model.neff"))
    assert neff.startswith("team/cache/neuronxcc-") and not any(key.endswith(".lock") for key in keys(bucket))
    bucket.put_object(Key=neff, Body=b"junk")
    rerun()
    triple()
    assert [lookup.is_hit for lookup in lookups] == [False, True, False]
    for message in "failed with 70", f"Got a cached failed neff at s3://{bucket.name}/team/cache/neuronxcc-":
        with pytest.raises(DeviceError, match=message):
            refused()


def test_the_command_compiles_into_the_bucket_and_cleans_only_ours(bucket, monkeypatch, lookups):
    real = "team/cache/neuronxcc-2.19.8089.0+8ab9f450/MODULE_1+e30acd3a/model.neff"
    bucket.put_object(Key=real, Body=b"real")
    with monkeypatch.context() as patch:
        patch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
        square()
    assert (
        "Total successful compilations: 1" in command("neuron_parallel_compile", "--command=compile").stdout
    )
    assert square() and lookups[-1].is_hit
    assert command("neuron_parallel_compile", "--command=clean").returncode == 0
    assert keys(bucket) == [real]


def test_a_lock_lasts_while_its_owner_lives(bucket, monkeypatch, capfd):
    owner = compiler(2, setup="from localneuron.compiler.cache import s3; s3.RENEWAL_SECONDS = 0.2")
    cache = libneuronxla.create_compile_cache(libneuronxla.CacheUrl.get_cache_url())
    try:
        assert owner.stdout.readline() == "compiling\n"
        (lock,) = (key for key in keys(bucket) if key.endswith(".lock"))
        taken = bucket.Object(lock).e_tag
        while bucket.Object(lock).e_tag == taken:  # The suite's timeout bounds the wait for a renewal.
            time.sleep(0.05)
        assert [len(paths) for paths in cache.get_hlos()] == [0, 1, 0, 0]
    finally:
        owner.kill()
        owner.wait()
    monkeypatch.setattr(s3, "LEASE_SECONDS", -math.inf)
    assert square() and "has died; taking over" in capfd.readouterr().err


def test_only_one_process_takes_over_an_expired_lock(bucket, monkeypatch):
    monkeypatch.setattr(s3, "LEASE_SECONDS", -math.inf)
    monkeypatch.setattr(s3, "RENEWAL_SECONDS", 3600)
    old, quick, slow = (s3.S3Store(f"s3://{bucket.name}") for _ in range(3))
    lapsed, taken = old.try_lock("lock"), []
    slow._client.meta.events.register(
        "after-call.s3.HeadObject", lambda **_: taken.append(quick.try_lock("lock"))
    )
    assert slow.try_lock("lock") is None and taken[0].was_abandoned
    lapsed.release()
    assert keys(bucket) == ["lock"]
    taken[0].release()
    assert keys(bucket) == []


def test_a_bucket_that_fails_midway_is_named_and_nothing_is_marked(bucket, monkeypatch, scale):
    from moto.s3.exceptions import AccessForbidden
    from moto.s3.models import S3Backend

    put = S3Backend.put_object

    def refusing(self, bucket_name, key_name, *rest, **keywords):
        if key_name.endswith(".neff"):
            raise AccessForbidden("No more")
        return put(self, bucket_name, key_name, *rest, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(S3Backend, "put_object", refusing)
        for size in range(2, 2 + scale):
            with pytest.raises(HostError, match=f"cache at s3://{bucket.name}/team"):
                square(size)
    assert keys(bucket) and not any(key.endswith((".done", ".log", ".lock")) for key in keys(bucket))
    assert all(square(size) for size in range(2, 2 + scale))


@pytest.mark.parametrize(
    ("url", "cause"), [("s3://absent/cache", "NoSuchBucket"), ("s3:///x", "bucket name")]
)
def test_a_wrong_bucket_is_named(bucket, monkeypatch, url, cause):
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", url)
    with pytest.raises(HostError, match=f"(?s)compile cache at {url}.*{cause}"):
        square()


def test_a_retried_put_recognises_its_own_lock(bucket):
    store = s3.S3Store(f"s3://{bucket.name}")
    store._client.meta.events.register_first(
        "needs-retry.s3.PutObject", lambda attempts, **_: 0 if attempts == 1 else None
    )
    lock = store.try_lock("lock")
    assert lock and s3.S3Store(f"s3://{bucket.name}").try_lock("lock") is None
    lock.release()
    assert keys(bucket) == []


def test_the_users_own_settings_are_followed(bucket, monkeypatch):
    """The client has its keys from the environment, and sends no request."""
    seen, make = [], boto3.session.Session.client

    def client(*args, **options):
        seen.append(os.environ["AWS_EC2_METADATA_DISABLED"])
        return make(*args, **options)

    monkeypatch.setattr(boto3.session.Session, "client", client)
    assert s3.S3Store("s3://any")._client.meta.config.retries["total_max_attempts"] == 3
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "10")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    assert s3.S3Store("s3://any")._client.meta.config.retries["total_max_attempts"] == 10
    assert seen == ["true", "false"]


def test_without_credentials_no_metadata_service_is_asked(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")  # This too would ask it, for the region.
    attempts = []

    def no_network(*address, **keywords):
        attempts.append(address)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    with pytest.raises(HostError, match="Unable to locate credentials"):
        square()
    assert not attempts and "AWS_EC2_METADATA_DISABLED" not in os.environ


def test_without_boto3_the_extra_is_named(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(HostError, match=r"localneuron\[s3\]"):
        square()
