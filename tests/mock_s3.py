"""Fixtures for a bucket in moto's server, on loopback."""

import itertools
import os
import socket

import boto3
import pytest
from moto.server import ThreadedMotoServer

_buckets = itertools.count()


@pytest.fixture(scope="module")
def port():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def bucket(port, tmp_path, monkeypatch):
    """The cache's bucket. A connection to anything but the mock is stopped, and fails the test."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    name = f"bucket-{next(_buckets)}"
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "BOTO_CONFIG": str(tmp_path / "none"),
        # Should the guard under test fail, its look-up too would go to the mock.
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{port}",
        "NEURON_COMPILE_CACHE_URL": f"s3://{name}/team/cache/",
    }
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    strangers, resolve = [], socket.getaddrinfo

    def only_the_mock(host, service, *rest, **keywords):
        if (host, service) != ("127.0.0.1", port):
            strangers.append(host)
            raise OSError("not the mock")
        return resolve(host, service, *rest, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    yield boto3.session.Session().resource("s3").create_bucket(Bucket=name)
    assert not strangers


def keys(bucket):
    return [item.key for item in bucket.objects.all()]
