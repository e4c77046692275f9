"""Kernels called from NumPy, PyTorch and JAX, on two cores and on several ranks."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from localneuron.errors import DeviceError, NotBuiltError
from localneuron.kernels import stored as stored_kernels
from localneuron.kernels.replay import replay
from nki_toplevel.bodies import normal, stored

X, RANKS = normal(8, 16), [normal(8, 4, seed=rank) for rank in range(4)]
ALL, PAIRS = (
    ncc.ReplicaGroup([[0, 1, 2, 3]]),
    ncc.ReplicaGroup.from_partition_op(4, ncc.rg_partition_op.mod, 2),
)
SCRIPT = """
import numpy as np, nki, nki.language as nl

@nki.jit
def double(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(out, nl.multiply(nl.load(x), 2.0))
    return out
"""


@nki.jit
def summed_over_cores(x):
    core, out = nl.program_id(0), nl.ndarray((2, 4, 16), x.dtype, nl.shared_hbm)
    own, total = nl.load(x[nl.ds(4 * core, 4)]), nl.ndarray((4, 16), x.dtype)
    nki.lnc.sendrecv_compute(own, total, 1 - core, 1 - core, nl.add)
    nki.lnc.sendrecv(own, own, 1 - core, 1 - core)
    nl.store(out[core], nl.subtract(total, own))
    return out


def test_two_cores_exchange_tiles_on_a_core_and_in_simulation():
    for call in (summed_over_cores[2], nki.simulate(summed_over_cores[2])):
        np.testing.assert_allclose(call(X).reshape(8, 16), X, atol=1e-6)
    with pytest.raises(DeviceError, match="needs LNC 2"):
        summed_over_cores(X)


def test_the_simulator_takes_and_gives_torch_tensors(monkeypatch):
    import torch

    @dataclass
    class Step(nl.NKIObject):
        amount: float

    @nki.jit
    def add_in_place(x, step):
        nl.store(x, nl.add(nl.load(x), step.amount))
        return x

    monkeypatch.setenv("NKI_SIMULATOR", "1")
    x = torch.ones(4, 4, dtype=torch.bfloat16)
    assert add_in_place(x, Step(2)).dtype == torch.bfloat16
    assert add_in_place(x, Step(0.5)).tolist() == x.tolist() == [[3.5] * 4] * 4


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.uint8, np.bool_])
def test_each_type_passes_through_a_core(dtype):
    found = nki.execute(lambda x: stored(nl.load(x)), x := abs(X).astype(dtype))
    assert found.dtype == dtype and found.tobytes() == x.tobytes()


def on_ranks(collective, shape, entry=nki.multi_rank_simulate):
    def kernel(x):
        collective([x], [out := nl.ndarray(shape, x.dtype, nl.shared_hbm)])
        return out

    return entry(kernel, world_size=4, per_rank_inputs=[((x,), {}) for x in RANKS])


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (lambda x, y: ncc.all_reduce(x, y, PAIRS, nl.maximum), lambda r: np.maximum(RANKS[r], RANKS[r - 2])),
        (lambda x, y: ncc.all_gather(x, y, ALL, 0), lambda r: np.concatenate(RANKS)),
        (lambda x, y: ncc.reduce_scatter(x, y, ALL, 0, nl.add), lambda r: sum(RANKS)[2 * r : 2 * r + 2]),
        (
            lambda x, y: ncc.all_to_all(x, y, ALL, 0),
            lambda r: np.concatenate([x[2 * r :][:2] for x in RANKS]),
        ),
        (lambda x, y: ncc.collective_permute(x, y, [(r, 3 - r) for r in range(4)]), lambda r: RANKS[3 - r]),
        (lambda x, y: ncc.collective_permute_implicit([x], [y], ALL), lambda r: RANKS[r - 1]),
        (lambda x, y: nisa.dma_copy(y[0], x[0][ncc.rank_id()]), lambda r: RANKS[r][r]),
    ],
)
def test_collectives_match_numpy(collective, expected):
    for entry in (nki.multi_rank_simulate, nki.multi_rank_execute):
        np.testing.assert_allclose(on_ranks(collective, expected(0).shape, entry), [*map(expected, range(4))])


def test_ranks_exchange_counts_that_are_known_at_run_time():
    def kernel(x, metadata):
        out = nl.zeros((2, 3), x.dtype, nl.shared_hbm)
        ncc.all_to_all_v_trigger(ncc.all_to_all_v_prepare([x], [out], ncc.ReplicaGroup([[0, 1]]), metadata))
        return out

    tables = np.uint32([[[1, 3], [0, 1], [0, 0]], [[2, 0], [2, 0], [0, 0]]])
    inputs = [((np.arange(4, dtype=np.int32) + 10 * rank + 1, tables[rank]), {}) for rank in range(2)]
    found = nki.multi_rank_simulate(kernel, world_size=2, per_rank_inputs=inputs)
    assert np.array(found).tolist() == [[[1, 0, 0], [13, 14, 0]], [[2, 3, 4], [0, 0, 0]]]
    assert tables[:, 2].tolist() == [[1, 2], [3, 0]]


def test_unwritten_memory_is_followed_through_a_collective():
    with pytest.raises(nki.MultiRankExecutionError, match="uninitialized"):
        on_ranks(lambda x, y: ncc.all_reduce([nl.empty_like(x[0])], y, ALL, nl.add), (8, 4))


def test_a_failed_or_missing_rank_is_named():
    def kernel(x, takes_part=True):
        if takes_part:
            ncc.all_reduce([x], [x], ncc.ReplicaGroup([[0, 1]]), nl.add)

    with pytest.raises(nki.MultiRankExecutionError, match="rank 1 has ended") as caught:
        nki.multi_rank_simulate(
            kernel, world_size=2, per_rank_inputs=[((X, rank == 0), {}) for rank in (0, 1)]
        )
    assert list(caught.value.rank_failures) == [0]
    with pytest.raises(NotBuiltError, match="needs rank 1"):
        nki.simulate(kernel)(X)


def test_a_stored_kernel_of_format_2_runs():
    kernel = stored_kernels.decode((Path(__file__).parents[1] / "golden" / "kernel_2.txt").read_text())
    [found] = replay(kernel, [X, np.int32([[3]])], False)
    np.testing.assert_allclose(found, np.roll(X, 4, 0) * 8)


def run_script(tmp_path, text, *command, **variables):
    (tmp_path / "script.py").write_text(SCRIPT + textwrap.dedent(text))
    dropped = "LOCALNEURON_IMPLIED", "NEURON_PLATFORM", "JAX_PLATFORMS"
    environment = {k: v for k, v in os.environ.items() if not k.startswith(dropped)} | variables
    command = [*command, sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def test_pytorch_calls_a_kernel_whose_lnc_is_the_graphs(tmp_path):
    text = """
        import torch, torch_xla
        x = torch.ones(4, 4).to(torch_xla.device())
        print(nki.__version__, (double[2](x) + double(x)).sum().item())
        double[1](x)
    """
    status, output = run_script(tmp_path, text)
    assert status and "0.8.1+localneuron 64.0" in output and "NCC_EVRF066" in output, output


def test_jax_calls_a_kernel_and_one_core_cannot_hold_two(tmp_path):
    text = """
        import jax
        x = jax.numpy.ones((4, 4))
        print("sum", jax.jit(lambda x: double(x).sum())(x))
        double[2](x)
    """
    status, output = run_script(
        tmp_path,
        text,
        NEURON_LOGICAL_NC_CONFIG="1",
        NEURON_CC_FLAGS="-lnc 1",
        NEURON_ENFORCE_NKI_LNC_CONSISTENCY="0",
    )
    assert status and "sum 32.0" in output and "NCC_ENKI003" in output, output


def test_check_passes_a_kernel_and_fails_a_hazard(tmp_path):
    check = str(Path(sys.executable).with_name("localneuron")), "check", "--"
    status, output = run_script(tmp_path, "double(np.ones((4, 4), np.float32))", *check)
    assert status == 0 and "Neuron 2.34" in output and "trn2.48xlarge" in output, output
    status, output = run_script(
        tmp_path, "nki.simulate(lambda: double(nl.ndarray((4, 4), 'float32', nl.hbm)))()", *check
    )
    assert status and "uninitialized" in output and "script.py:7" in output, output
