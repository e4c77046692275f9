import warnings

import pytest

from localneuron.errors import DeviceWarning


@pytest.fixture(autouse=True)
def no_false_alarms():
    """A kernel that is right must pass in silence."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeviceWarning)
        warnings.filterwarnings("ignore", "The same lines keep being compiled")
        warnings.filterwarnings("ignore", "Block dimension is deprecated")
        yield
