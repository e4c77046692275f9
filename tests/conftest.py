import os
import shutil
import signal
import tempfile

import pytest

from localneuron.simulations import release_cores


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run what CI has no time for")
    parser.addoption("--without-cpu-kernels", action="store_true", help="leave all code to XLA, as on Arm")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_configure(config):
    """Give each worker an instance and caches of its own, and none of the caller's Neuron settings."""
    # A shell starts a background job with Ctrl-C ignored, which the tests' own processes would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in list(os.environ):
        if name.startswith(("NEURON", "LOCALNEURON_", "XLA_")):
            del os.environ[name]
    if config.getoption("--without-cpu-kernels"):
        os.environ["LOCALNEURON_HOST_ROUTINES"] = "off"
    os.environ["JAX_PLATFORMS"] = "cpu"  # As an oracle, JAX must not run on the device that it judges.
    home = tempfile.mkdtemp(prefix="localneuron-test-")
    os.environ["LOCALNEURON_HOME"] = home
    caches = tempfile.mkdtemp(prefix="localneuron-test-caches-")
    os.environ["NEURON_COMPILE_CACHE_URL"] = os.path.join(caches, "neffs")
    os.environ["LOCALNEURON_HOST_CACHE"] = os.path.join(caches, "host")
    config.add_cleanup(lambda: shutil.rmtree(caches, ignore_errors=True))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))


@pytest.fixture(params=[1, pytest.param(10, marks=pytest.mark.exhaustive)], ids=["usual", "tenfold"])
def scale(request):
    """How many times its usual size a stress test has."""
    return request.param


@pytest.fixture(autouse=True, scope="module")
def cores_given_back():
    """Training takes one core and inference all of them, so no file may inherit another's."""
    yield
    release_cores()
