import os
import shutil
import tempfile


def pytest_configure(config):
    """Give each worker an instance of its own, and none of the caller's Neuron settings."""
    for name in list(os.environ):
        if name.startswith(("NEURON", "LOCALNEURON_")):
            del os.environ[name]
    home = tempfile.mkdtemp(prefix="localneuron-test-")
    os.environ["LOCALNEURON_HOME"] = home
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
