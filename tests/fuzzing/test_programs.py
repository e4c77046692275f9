import gc

import pytest

from fuzzing import programs
from support import EXACT

FOUND_FAULTS = [0, 37, 744, 4108]


@pytest.mark.parametrize("seed", [*FOUND_FAULTS, *range(1000, 1030)])
def test_a_random_program_gives_what_eager_does(seed, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    gc.collect()  # No tensor of an earlier test joins this one's graphs.
    programs.check(seed)
