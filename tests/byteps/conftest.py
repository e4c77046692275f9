import os

import pytest
from tests.byteps.cluster import Cluster


@pytest.fixture(autouse=True, scope="module")
def no_byteps_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("DMLC_", "BYTEPS_", "PS_", "NVIDIA_VISIBLE")):
                patch.delenv(name)
        yield


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as started:
        yield started
